"""The names of the entries of a run folder, and the writing of text files.

This module does not import JAX, so that the report can use it. `folder.py` decides when each entry is written.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from burnish.disk import replacing

MANIFEST = "run.json"
RECIPE = "recipe.toml"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
MISTAKES = "report.mistakes.jsonl"
PREVIEW = "report.preview.json"
MODEL_FOLDER = "model"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
HELD_OUT = "held_out.json"
ALL_ENTRIES = (
    MANIFEST,
    RECIPE,
    METRICS,
    SAMPLES,
    MISTAKES,
    PREVIEW,
    MODEL_FOLDER,
    REPORT,
    TENSORBOARD,
    CHECKPOINTS,
    HELD_OUT,
)


def read_preview(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """The samples from "before" and "after" training. They only serve the report, so a damaged file counts as none."""
    try:
        return TypeAdapter(dict[str, list[dict[str, Any]]]).validate_json((folder / PREVIEW).read_bytes())
    except (FileNotFoundError, ValidationError):
        return {}


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Writes a file so that a reader, or a crash, sees the old text or the new and never a part."""
    pieces = [text] if isinstance(text, str) else text
    with replacing(path) as file:
        file.writelines(piece.encode() for piece in pieces)


def write_lines(lines: Iterable[str], path: Path) -> None:
    """Writes a user's output file, which replaces an older one only once it is whole."""
    # A pipe or a device cannot be replaced by a rename. A descriptor's file is the shell's, which may be appending.
    if path.is_relative_to("/dev/fd") or (path.exists() and not path.is_file()):
        with path.open("a", encoding="utf-8") as stream:
            stream.writelines(lines)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path.resolve(), lines)  # A link stays, and the file that it points to is replaced.
