"""Loading and calling a user's code. Loading runs its file, so a recipe that names code is as trusted as a script.

`call` is the way to run such code: it is `supervised`, and a failure is a `BurnishError` that names the line. Code
that is called very often has one `supervised` around many calls, and `reporting_failure` around each.
"""

import importlib
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from burnish.errors import BurnishError, brief, suggest
from burnish.supervision import Timeout, supervised
from burnish.threads import Overdue

Value = TypeVar("Value")
Source = str | Callable[..., Any]
"""The user's file, or a function in it."""
Modules = dict[str, ModuleType]
"""The files and modules that have been loaded, by the names that a recipe has for them."""


def call(work: Callable[[], Value], failure: str, source: Source, timeout: Timeout | None = None) -> Value:
    """Runs a user's code. `failure` begins the message for an exception, as in 'The reward "x" raised'."""
    return supervised(reporting_failure(failure, source)(work), timeout)


@contextmanager
def reporting_failure(failure: str, source: Source, advice: str = "") -> Iterator[None]:
    """Turns whatever a user's code raises into one message, also SystemExit and asyncio's CancelledError."""
    try:
        yield
    except (KeyboardInterrupt, Overdue):
        raise
    except BaseException as error:
        raise BurnishError(f"{failure} {_describe_failure(error, source)}{advice}") from error


def taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """All of these keyword arguments if the function has a `**` parameter, and otherwise those that it names."""
    parameters = inspect.signature(function).parameters
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any_name or name in parameters}


def load_function(reference: str, modules: Modules | None = None) -> Callable[..., Any]:
    return load(reference, "function", callable, modules)


def load(reference: str, kind: str, is_of_kind: Callable[[Any], bool], modules: Modules | None = None) -> Any:
    """What "file.py:name" or "package.module:name" stands for. Its file is run, unless it is among the `modules`."""
    modules = {} if modules is None else modules
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise BurnishError(f'"{reference}" should name a {kind}, as "file.py:name" or "package.module:name".')
    if home.endswith(".py") and not Path(home).is_file():
        raise BurnishError(f"The Python file {home} does not exist.")
    load_module = partial(_run_file, Path(home)) if home.endswith(".py") else partial(importlib.import_module, home)
    if home not in modules:
        modules[home] = call(load_module, f"Loading {home} raised", home)
    module = modules[home]
    found = getattr(module, name, None)
    if not is_of_kind(found):
        known = [other for other, value in vars(module).items() if is_of_kind(value)]
        raise BurnishError(f'{home} has no {kind} "{name}".{suggest(name, known)}')
    return found


def _run_file(path: Path) -> ModuleType:
    module_name = f"_burnish_user_{zlib.crc32(bytes(path)):x}"  # A file called json.py must not displace that module.
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that it can import its neighbours, as a script can.
    # Compiled from the text, since cached bytecode misses an edit of equal size within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def _describe_failure(error: BaseException, source: Source) -> str:
    """An exception in one line, with the last place that it passed in the user's own file."""
    filename = source.__code__.co_filename if inspect.isfunction(source) else source
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe_exception(error) + place


def describe_exception(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # Its class is the user's too.
        message = brief(error.args)
    return f"{type(error).__name__}: {message}"
