"""Numbers recorded from other systems. Each file names its source; a case with a "wart" records a wrong result."""

import json
from pathlib import Path

import numpy as np


def cases(name):
    """The cases of one file, by name."""
    return {case["name"]: case for case in json.loads(Path(__file__).with_name(f"{name}.json").read_text())["cases"]}


def array(values):
    """Non-finite numbers are stored as strings."""
    values = np.array(values)
    return values.astype(np.int32 if values.dtype.kind == "i" else np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False)
    assert np.shape(actual) == np.shape(expected)
