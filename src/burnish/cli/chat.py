"""The terminal's side of `burnish chat`: reading lines, showing replies, and Ctrl-C."""

import importlib
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from types import FrameType

from burnish.cli.terminal import Results, notify
from burnish.data.conversation import Message
from burnish.errors import BurnishError
from burnish.mesh.cluster import working
from burnish.process import handling
from burnish.recipe.reading import Overrides, Source
from burnish.run.chat import Speaker, Stopped, open_chat
from burnish.run.memory_advice import advising_on_memory

_NAMES_IN_COMPARISON = ("start", "tuned")
_HELP = "Ctrl-C stops a reply, /reset forgets the conversation, and /exit or Ctrl-D leaves."


class _Screen:
    """Shows replies on standard output, and stops one at its next token once Ctrl-C has come."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.is_replying = False
        self.must_stop = False

    def write(self, text: str) -> None:
        if self.must_stop:
            raise Stopped
        self._results.write(text)

    def tools_answered(self, answers: Sequence[Message]) -> None:
        self._results.print()
        for answer in answers:
            self._results.print(f"[{answer['name']}] {answer['content']}")

    def on_ctrl_c(self, _number: int, _frame: FrameType | None) -> None:
        """A second one does not wait for the next token, which a slow tool may hold up."""
        if not self.is_replying:
            raise KeyboardInterrupt
        if self.must_stop:
            raise Stopped
        self.must_stop = True


def run_chat(results: Results, source: Source, overrides: Overrides, compare: bool) -> None:
    load, layout = open_chat(source, overrides, compare)
    screen = _Screen(results)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    is_interactive = sys.stdin.isatty()
    with working(layout), advising_on_memory():
        speakers = load()
        if not speakers[0].player.prompting.chat:
            notify(
                "This model gets plain prompts, so each line stands alone. For its chat template, set data.chat=true."
            )
        # With piped input, Ctrl-C ends the command as it ends any other.
        with handling(signal.SIGINT, screen.on_ctrl_c) if is_interactive else nullcontext():
            for line in _typed_lines() if is_interactive else _piped_lines():
                if line.strip() == "/exit":
                    return
                if line.strip() == "/reset":
                    for speaker in speakers:
                        speaker.forget()
                elif line.strip():
                    _answer(line, speakers, screen, results, goes_on=is_interactive)


def _answer(line: str, speakers: Sequence[Speaker], screen: _Screen, results: Results, goes_on: bool) -> None:
    """With `goes_on`, a line that the model cannot be given is only refused, and the conversation is kept."""
    for index, speaker in enumerate(speakers):
        if len(speakers) > 1:
            results.write(f"{_NAMES_IN_COMPARISON[index]}: ")
        screen.must_stop = False
        screen.is_replying = True
        try:
            has_ended = speaker.reply(line, screen)
            results.print()
            if not has_ended:
                notify("(The reply ran into a limit: decode.max_new_tokens, or with tools env.max_turns.)")
        except Stopped:
            results.print()
        except BurnishError as error:
            if not goes_on:
                raise
            notify(f"error: {error}")
        finally:
            screen.is_replying = False


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Importing it gives `input` line editing, and the arrow keys a history.
        importlib.import_module("readline")
    notify(_HELP)
    while True:
        try:
            # `input` edits lines only through the process's own stream, which now leads to standard error.
            with redirect_stdout(sys.__stdout__):
                line = input("> ")
        except KeyboardInterrupt:
            notify("")
            continue
        except EOFError:
            notify("")
            return
        yield line


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin:
        yield line.rstrip("\r\n").removeprefix("\ufeff")
