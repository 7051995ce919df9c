import json
import os
import shutil

import pytest

from burnish.metrics.mistakes import MistakeCounts
from burnish.reporting import write_report
from tests.reporting.test_report import sample, write_run
from tests.training.runs import write_rows

pytestmark = pytest.mark.browser

MARKUP = (
    "\"'></p></pre></title></svg><script>window.ran = 1</script>"
    '<img src="absent.png" onerror="window.ran = 1"><b id="markup">{{ 7 * 7 }} &amp;</b>'
)
FOLDER = "<img src=absent.png onerror=window.ran=1>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium,
            # Chromium will not start its sandbox as root.
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module", params=[1, 2], ids=["one run", "two runs"])
def url(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    keys = ("loss", "reward", f"reward/{MARKUP}", f"source/{MARKUP}/loss", f"eval/{MARKUP}")
    metrics = [{"step": n} | dict.fromkeys(keys, 1 / n) for n in range(1, 11)]
    samples = [sample(0, MARKUP, MARKUP), sample(10, MARKUP, "w" * 500)]
    runs = [
        write_run(root / str(n) / FOLDER, metrics, samples, f"task = {json.dumps(MARKUP)}\n{json.dumps(MARKUP)} = {n}")
        for n in range(request.param)
    ]
    write_report(runs, root / "report.html")
    return (root / "report.html").as_uri()


@pytest.fixture
def open_page(browser):
    yield browser.new_page
    for context in browser.contexts:
        context.close()


@pytest.mark.parametrize("width", [360, 1280])
def test_charts_are_drawn_and_fit_the_screen_without_scripts(open_page, url, width):
    page = open_page(viewport={"width": width, "height": 800}, java_script_enabled=False)
    page.goto(url)
    assert page.locator("figure").count() == 5
    for figure in page.locator("figure").all():
        card, line = figure.bounding_box(), figure.locator("polyline").first
        box = line.evaluate("line => line.getBoundingClientRect().toJSON()")
        assert card["width"] / 2 < box["width"] < card["width"]
        assert 80 < box["height"] < card["height"]
        assert line.evaluate("line => getComputedStyle(line).stroke").startswith("rgb")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("bypass_csp", [False, True], ids=["with the policy", "by escaping alone"])
def test_markup_stays_text_and_nothing_is_requested(open_page, url, bypass_csp):
    page = open_page(bypass_csp=bypass_csp)
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(url)
    for selector in (".prompt", ".completion .text", "#rewards b", "#evaluation tbody th"):
        assert page.locator(selector).first.inner_text() == MARKUP
    assert FOLDER in page.locator("body").inner_text()
    assert page.locator("script, img, #markup").count() == 0
    assert page.evaluate("window.ran") is None
    assert (requests, messages) == ([url], [])


@pytest.mark.parametrize("width", [360, 1280])
def test_the_mistakes_among_77_classes_fit_the_screen_and_stay_text(open_page, tmp_path, width):
    labels = [MARKUP, *(f"balance_not_updated_after_cheque_or_cash_deposit_{number}" for number in range(76))]
    counts = MistakeCounts()
    for row, label in enumerate(labels):
        counts.add([label], [label])
        counts.add([label], [labels[row - 1]])
        counts.add_wrong_row(row, MARKUP, [label], [labels[row - 1]], loss=1 / (row + 1))
    run = write_run(tmp_path / "run", [{"step": 1, "eval/accuracy": 0.5}])
    write_rows(run / "report.mistakes.jsonl", [{"step": 1} | counts.tables()])
    write_report([run], tmp_path / "report.html")

    page = open_page(viewport={"width": width, "height": 800}, bypass_csp=True)
    page.goto((tmp_path / "report.html").as_uri())
    assert sorted(page.locator(".classes td:first-child").all_inner_texts()) == sorted(labels)
    for selector in (".confusions td", ".wrong .text", ".wrong bdi"):
        assert page.locator(selector).first.inner_text() == MARKUP
    assert page.locator("script, img, #markup").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for card in page.locator("#mistakes .card").all():
        assert card.evaluate("card => card.scrollWidth <= card.clientWidth")


@pytest.mark.parametrize("url", [1], indirect=True)
def test_the_policy_stops_a_script_that_got_into_the_page(open_page, url):
    page = open_page()
    page.goto(url)
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("url", [1], indirect=True)
def test_the_page_follows_the_colour_scheme(open_page, url):
    page = open_page()
    page.goto(url)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        paper, ink = page.evaluate(
            "['backgroundColor', 'color'].map(name => +getComputedStyle(document.body)[name].match(/\\d+/))"
        )
        assert (paper - ink if scheme == "light" else ink - paper) > 150
