import itertools
import json
import subprocess
import sys

import numpy as np
import pyarrow
import pytest

from burnish import BurnishError
from burnish.data.readers import read_table
from burnish.data.table import Tally

ROWS = [{"text": "NA", "n": 1.5, "tags": [1, 2]}, {"text": None, "n": None, "tags": []}]


def values(table):
    return [row.values for row in table.rows(Tally())]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [row | {"tags": np.array(row["tags"], int)} for row in ROWS],
        lambda: {key: [row[key] for row in ROWS] for key in ROWS[0]},
        lambda: iter(ROWS),
        lambda: pyarrow.Table.from_pylist(ROWS),
        lambda: pytest.importorskip("pandas").DataFrame(ROWS),
        lambda: pytest.importorskip("datasets").Dataset.from_list(ROWS).with_format("numpy"),
    ],
    ids=["list", "columns", "iterator", "arrow", "pandas", "datasets"],
)
def test_every_source_gives_the_same_rows_twice_and_the_same_digest(make):
    table = read_table(make())
    assert values(table) == values(table) == ROWS
    assert table.digest() == read_table(ROWS).digest() != read_table(ROWS[::-1]).digest()


def test_an_endless_iterator_opens_and_passes_over_it_may_interleave():
    table = read_table(map(str, itertools.count()))
    assert (table.restartable, table.digest(), table.fraction_read()) == (False, None, None)
    pairs = itertools.islice(zip(table.rows(Tally()), table.rows(Tally()), strict=True), 3000)
    assert [(a.values["text"], b.values["text"]) for a, b in pairs] == [(str(n), str(n)) for n in range(3000)]


def test_an_iterator_that_raised_never_passes_for_a_shorter_one():
    table = read_table(str(1 / (1500 - n)) for n in range(2000))
    with pytest.raises(ZeroDivisionError):
        values(table)
    with pytest.raises(BurnishError, match="failed at row 1501"):
        values(table)


def test_a_factory_is_restartable_and_has_no_digest():
    table = read_table(lambda: iter(ROWS))
    assert values(table) == values(table) == ROWS
    assert (table.restartable, table.digest()) == (True, None)
    spent = iter(ROWS)
    with pytest.raises(BurnishError, match="same iterator twice"):
        values(read_table(lambda: spent))


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no rows"), (["a", 3], "row 2"), ({"a": [1], "b": []}, "same number"), (3, "path"), ("hf://x", "OWNER/NAME")],
)
def test_a_source_of_the_wrong_shape_is_refused(source, message):
    with pytest.raises(BurnishError, match=message):
        read_table(source)


def test_class_labels_come_as_names_streamed_or_not():
    datasets = pytest.importorskip("datasets")
    label = datasets.ClassLabel(names=["pos", "neg"])
    features = datasets.Features({"label": label, "tags": datasets.List(label)})
    dataset = datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0], []]}, features)
    expected = [{"label": "neg", "tags": ["pos"]}, {"label": None, "tags": []}]
    assert values(read_table(dataset)) == values(read_table(dataset.to_iterable_dataset())) == expected


def test_a_data_set_is_loaded_by_id_and_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "owner" / "name").mkdir(parents=True)
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"text": split}))
    assert values(read_table("hf://datasets/owner/name:test")) == [{"text": "test"}]
    with pytest.raises(BurnishError, match=r"cannot be loaded.*dev"):
        read_table("hf://datasets/owner/name:dev")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BurnishError, match=r'pip install "burnish\[hub-data\]"'):
        read_table("hf://datasets/owner/name")


def test_reading_needs_neither_jax_nor_pandas():
    code = "import sys; sys.modules.update(jax=None, pandas=None, datasets=None)\n"
    subprocess.run([sys.executable, "-c", code + "import burnish.data.readers as r; r.read_table(['a'])"], check=True)


def test_file_names_and_an_open_file_do_not_pass_for_texts(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\na\n")
    with pytest.raises(BurnishError, match=r"list of files.*pattern"):
        read_table([str(path)])
    with path.open() as file, pytest.raises(BurnishError, match="Give its path"):
        read_table(file)
