"""Tokenising a table once, into Arrow files that are then mapped into memory.

An entry is a folder of numbered parts, named by a digest of all that decides its content. A part appears only when it
is whole, so a stopped preparation goes on after its last part, and two processes can fill one entry without a lock.
"""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from burnish.data.columns import Columns
from burnish.data.dataset import Dataset, Encoder, chunks, describe_tally
from burnish.data.table import Row, Table, Tally
from burnish.errors import BurnishError

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 512
PART_BYTES = 2**24
_SECONDS_BETWEEN_NOTICES = 5


def prepare(columns: Columns, encode: Encoder, limit: int | None, home: str | bool, settings: Any) -> Dataset:
    """`settings` is JSON that stands for all that `encode` depends on. `home` is the value of `data.cache`."""
    table = columns.table
    folder = _entry(home, table, [table.name, columns.named, columns.listed, columns.templates, limit, settings])
    parts = list(_whole_parts(folder))
    cached = bool(parts) and _notes(parts[-1])["last"]
    if not cached:
        try:
            _fill(folder, parts, columns, encode, limit)
        except OSError as error:
            raise BurnishError(
                f"Cannot write tokenised data in {folder}: {error.strerror or error}. Choose a folder with data.cache."
            ) from error
        parts = list(_whole_parts(folder))
    if not parts or not (notes := _notes(parts[-1]))["last"]:
        raise BurnishError(f"The tokenised data in {folder} changed while it was written. Run the command again.")
    dataset = Dataset([part for part in parts if len(part)])
    summary = describe_tally(Tally(notes["passed_over"]) + Tally(notes["changed"]))
    if not len(dataset):
        raise BurnishError(
            f"{table.name} has no row with a target left{summary}. Check the columns and data.max_length."
        )
    source = ", from the cache" if cached else ""
    logger.info("%s: %s examples with %s%s%s.", table.name, f"{len(dataset):,}", columns.describe(), summary, source)
    return dataset


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "burnish"


def _entry(home: str | bool, table: Table, settings: Any) -> Path:
    if home is not False and (digest := table.digest()):
        key = hashlib.sha256(json.dumps([_code_digest(), digest, settings], sort_keys=True).encode()).hexdigest()
        folder = (cache_home() if home is True else Path(home)) / key[:32]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        except OSError as error:
            logger.warning("Cannot keep tokenised data in %s (%s). Set data.cache.", folder.parent, error.strerror)
    scratch = tempfile.mkdtemp(prefix="burnish-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


@cache
def _code_digest() -> str:
    """Stands for the code that makes records, so that no upgrade can meet stale ones."""
    package = Path(__file__).parents[1]
    files = sorted(file for part in ("data", "tasks") for file in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _whole_parts(folder: Path) -> Iterator[pa.RecordBatch]:
    """The parts, up to the first that is missing or damaged."""
    for number in range(2**31):
        try:
            with pa.memory_map(str(folder / f"{number}.arrow")) as file:
                part = pa.ipc.open_file(file).get_batch(0)
        except (OSError, pa.ArrowException):
            return
        yield part
        if _notes(part)["last"]:
            return


def _notes(part: pa.RecordBatch) -> dict[str, Any]:
    """Running totals, up to the end of this part."""
    return json.loads(part.schema.metadata[b"notes"])


def _fill(folder: Path, done: list[pa.RecordBatch], columns: Columns, encode: Encoder, limit: int | None) -> None:
    table, passed_over, number = columns.table, Tally(), len(done)
    notes: dict[str, Any] = _notes(done[-1]) if done else {"rows": 0, "changed": {}}
    rows, changed = notes["rows"], Tally(notes["changed"])
    if done:
        logger.info("%s: going on after the %s rows that were already prepared.", table.name, f"{rows:,}")
    waiting: list[pa.RecordBatch] = []

    def write(last: bool) -> None:
        totals = {"rows": rows, "changed": changed, "passed_over": passed_over if last else {}}
        part = pa.concat_batches(waiting) if waiting else pa.record_batch({"length": pa.array([], pa.int64())})
        part = part.replace_schema_metadata({"notes": json.dumps(totals | {"last": last})})
        partial = folder / f".{number}-{os.urandom(8).hex()}.partial"  # Hosts that share the cache may share a pid.
        try:
            with partial.open("wb") as file:
                with pa.ipc.new_file(file, part.schema) as writer:
                    writer.write_batch(part)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(folder / f"{number}.arrow")
        finally:
            partial.unlink(missing_ok=True)
        waiting.clear()

    noticed, size = time.monotonic(), 0
    for count, batch, tally in _encoded(islice(table.rows(passed_over), rows, limit), columns, encode):
        rows += count
        changed.update(tally)
        if len(batch):
            waiting.append(batch)
            size += batch.nbytes
        if size >= PART_BYTES:
            write(last=False)
            number, size = number + 1, 0
        if time.monotonic() - noticed >= _SECONDS_BETWEEN_NOTICES:
            noticed, fraction = time.monotonic(), table.fraction_read()
            share = " (if they have no end, set data.endless)" if fraction is None else f", {fraction:.0%}"
            logger.info("Preparing %s: %s rows%s.", table.name, f"{rows:,}", share)
    write(last=True)


def _encoded(rows: Iterable[Row], columns: Columns, encode: Encoder) -> Iterator[tuple[int, pa.RecordBatch, Tally]]:
    """Encodes chunks in order. The tokenizer spreads each over the cores, while other threads read and convert."""

    def work(some: list[Row]) -> tuple[int, pa.RecordBatch, Tally]:
        tally = Tally()
        return len(some), pa.RecordBatch.from_pylist(encode(some, columns, tally)), tally

    pieces = chunks(rows, ROWS_AT_ONCE)
    # The first goes alone, so that what the encoder sets up on first use is set up once.
    yield from map(work, islice(pieces, 1))
    running: deque[Future[tuple[int, pa.RecordBatch, Tally]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for some in pieces:
            running.append(pool.submit(work, some))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)
