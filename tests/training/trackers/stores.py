"""Reads what each tracker has stored. No tracker is imported here, since importing one changes the process."""

import json
import math
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass, field

# The library has no public reader of its offline files. They are LevelDB's logs of protocol buffers.
_READ_WANDB = """
import json, struct, sys
from google.protobuf.json_format import MessageToDict
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4
for path in sys.argv[1:]:
    data, at, pieces = open(path, "rb").read(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (WHOLE, LAST):
            print(json.dumps(MessageToDict(Record.FromString(pieces))))
            pieces = b""
"""


@dataclass
class Stored:
    name: str = ""
    project: str = ""
    settings: dict = field(default_factory=dict)
    points: list = field(default_factory=list)
    """Each value with its metric's name and its step."""
    status: object = None
    tags: dict = field(default_factory=dict)

    def series(self, metric):
        return [(step, value) for name, step, value in self.points if name == metric]


def _rows(database, query, *values):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query, values).fetchall()


def in_mlflow(root):
    store = root / "mlflow.db"
    query = "SELECT run_uuid, r.name, e.name, status FROM runs r JOIN experiments e USING (experiment_id)"
    runs = []
    for run, name, experiment, status in _rows(store, f"{query} ORDER BY start_time"):
        params = dict(_rows(store, "SELECT key, value FROM params WHERE run_uuid = ?", run))
        tags = dict(_rows(store, "SELECT key, value FROM tags WHERE run_uuid = ?", run))
        rows = _rows(store, "SELECT key, step, value, is_nan FROM metrics WHERE run_uuid = ? ORDER BY step", run)
        points = [(key, step, math.nan if is_nan else value) for key, step, value, is_nan in rows]
        runs.append(Stored(name, experiment, params, points, status, tags))
    return runs


def in_trackio(root):
    (store,) = (root / "trackio").glob("*.db")
    runs = {}
    for run, name, step, metrics in _rows(store, "SELECT run_id, run_name, step, metrics FROM metrics ORDER BY id"):
        stored = runs.setdefault(run, Stored(name, store.stem))
        stored.points += [(key, step, value) for key, value in json.loads(metrics).items()]
    for run, config in _rows(store, "SELECT run_id, config FROM configs"):
        runs[run].settings = json.loads(config)
    return list(runs.values())


def in_wandb(root):
    """The launches of one id are joined, as `wandb sync` is to join them."""
    files = sorted(root.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    printed = subprocess.run([sys.executable, "-P", "-c", _READ_WANDB, *files], capture_output=True, check=True).stdout
    runs = {}
    for record in map(json.loads, printed.splitlines()):
        if run := record.get("run"):
            stored = runs.setdefault(run["runId"], Stored(run["displayName"], run["project"]))
            stored.settings = _values(run["config"]["update"])
        elif history := record.get("history"):
            values = _values(history["item"])
            stored.points += [(key, values["_step"], value) for key, value in values.items()]
        elif "exit" in record:
            stored.status = record["exit"].get("exitCode", 0)
    return list(runs.values())


def _values(items):
    return {item.get("key") or ".".join(item["nestedKey"]): json.loads(item["valueJson"]) for item in items}


READERS = {"wandb": in_wandb, "mlflow": in_mlflow, "trackio": in_trackio}
