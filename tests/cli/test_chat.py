import io
import json
import os
import pty
import re
import select
import subprocess
import sys
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

import burnish
from burnish.run.chat import _Stream
from tests import tiny
from tests.tools import game_recipe, tool_recipe
from tests.training.runs import text_recipe, words

SHORT = {"decode.max_new_tokens": 6, "decode.strategy": "greedy"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It writes only letters, so that each reply is one line."""
    folder = tiny.write_llama(tmp_path_factory.mktemp("models") / "llama", max_position_embeddings=4096)
    vocabulary = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][[index for token, index in vocabulary.items() if not re.fullmatch("[a-z]+", token)]] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def chat(command, monkeypatch):
    def run(text, *given):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape")), "utf-8"))
        return command("chat", *given)

    return run


def reply(source, *texts, keys=SHORT):
    messages = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]
    (prediction,) = burnish.predict(source, keys, input=[{"messages": messages}])
    return prediction["completion"]


def test_each_piped_line_is_a_turn_of_one_conversation_until_it_is_reset(chat, llama):
    outcome = chat("\ufeffhello\r\n\nagain\n/reset\nagain\n/exit\nunread\n", f"model.name={llama}", *words(SHORT))
    model = {"task": "text-generation", "model.name": llama}
    first = reply(model, "hello")
    expected = [first, reply(model, "hello", first, "again"), reply(model, "again")]
    assert outcome.out.splitlines() == expected and expected[1] != expected[2]


def test_a_run_answers_with_its_own_system_message_beside_its_starting_model(chat, llama, tmp_path):
    recipe = {"task": "text-generation", "model.name": llama, "data.system": "Be brief.", "out": tmp_path / "run"}
    rows = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the cat"}]}]
    run = burnish.train(recipe | {"data.train": rows, "train.steps": 3, "optimizer.learning_rate": 0.02}).folder
    start, tuned = reply(recipe, "hello"), reply(run, "hello")
    assert chat("hello\n", run, "--compare", *words(SHORT)).out == f"start: {start}\ntuned: {tuned}\n"
    assert start not in (tuned, reply(recipe | {"data.system": None}, "hello"))


def test_a_model_of_plain_prompts_gets_each_line_alone_in_its_runs_form(chat, tmp_path):
    run = burnish.train(text_recipe(tmp_path) | {"data.templates.prompt": "{prompt} ="}).folder
    outcome = chat("12\n12\n", run, *words(SHORT))
    (prediction,) = burnish.predict(run, SHORT, input=[{"prompt": "12"}])
    assert outcome.out == f"{prediction['completion']}\n" * 2
    assert "each line stands alone" in outcome.err


def test_bytes_that_are_no_text_are_replaced(chat, llama):
    outcomes = [chat(line, f"model.name={llama}", *words(SHORT)) for line in ("caf\udce9\n", "caf\ufffd\n")]
    assert outcomes[0].status == 0 and outcomes[0].out == outcomes[1].out


def test_an_empty_thought_is_not_shown_however_many_tokens_it_has():
    text = "<think>\n\n</think>\n\nthe <b>"
    shown = []
    decode = SimpleNamespace(texts_of=lambda turns, _: [turns[0].removeprefix("<think>\n\n</think>").lstrip()])
    stream = _Stream(SimpleNamespace(prompting=decode, decoder=None), SimpleNamespace(write=shown.append))
    for end in range(len(text)):
        stream.drew(text[: end + 1])
    assert "".join(shown) == "the <b>"


@pytest.mark.parametrize("learnt_from", [pytest.param("rewards", marks=pytest.mark.slow), "labels"])
def test_tools_are_called_and_their_answers_shown(chat, tmp_path, learnt_from):
    recipe = tool_recipe(tmp_path)
    keys = {"decode.max_new_tokens": 40}
    if learnt_from == "labels":
        keys |= {"env.tools": json.dumps(recipe["env.tools"]), "decode.strategy": "sample"}
        recipe = {key: recipe[key] for key in ("model.name", "out", "train.steps")}
        recipe |= {"task": "text-generation", "data.train": [{"prompt": "1", "completion": "2"}], "data.chat": True}
    lines = chat("12\n/reset\n" * 6, burnish.train(recipe).folder, *words(keys)).out.splitlines()
    assert {line for line in lines if line.startswith("[add]")} == {"[add] 3", "[add] 1100"}


def test_a_conversation_keeps_one_environment(chat, tmp_path):
    keys = {key: value for key, value in game_recipe(tmp_path).items() if key.startswith(("model", "env", "decode"))}
    lines = chat("12\n" * 6, *words(keys), "decode.strategy=sample").out.splitlines()
    totals = [int(line.split()[1]) for line in lines if line.startswith("[add]")]
    assert len(totals) > 3 and totals == sorted(set(totals))


def test_a_conversation_that_outgrows_the_model_loses_its_start_with_a_warning(chat, llama):
    outcome = chat("hello\n" * 3, f"model.name={llama}", "data.max_length=64", *words(SHORT))
    assert outcome.status == 0 and len(outcome.out.splitlines()) == 3
    assert "the start of the conversation is left out" in outcome.err


def test_what_cannot_chat_is_refused(chat, llama, classifier_folder):
    classifier = chat("hello\n", "task=text-classification", f"model.name={classifier_folder}")
    assert classifier.status == 2 and "burnish predict" in classifier.err
    untrained = chat("hello\n", f"model.name={llama}", "--compare")
    assert untrained.status == 2 and "needs a run folder" in untrained.err


class Terminal:
    """Runs a command with a terminal of its own, in which Ctrl-C is a key."""

    def __init__(self, *command):
        self._ours, theirs = pty.openpty()
        login = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
        self.process = subprocess.Popen([sys.executable, "-c", login, *command], stdin=theirs)
        os.close(theirs)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def read_until(self, is_enough):
        shown = ""
        while not is_enough(shown):
            assert select.select([self._ours], [], [], 120)[0], shown
            shown += os.read(self._ours, 1 << 16).decode(errors="replace")
        return shown

    def read_to_prompt(self):
        return self.read_until(lambda shown: shown.endswith("> "))


def test_in_a_terminal_a_reply_streams_and_ctrl_c_stops_only_the_reply(llama):
    terminal = Terminal("-m", "burnish", "chat", f"model.name={llama}", "decode.max_new_tokens=3000")
    try:
        assert "Ctrl-C stops a reply" in terminal.read_to_prompt()
        for line in ("hello", "again"):
            terminal.type(f"{line}\r")
            assert "> " not in terminal.read_until(lambda shown: len(shown) > 30)
            terminal.type("\x03")
            assert "ran into a limit" not in terminal.read_to_prompt()
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
