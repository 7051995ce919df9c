"""Schemas, the check of arguments, and the running of calls."""

import enum
import gc
import threading
from dataclasses import dataclass
from typing import Literal

import pytest

from burnish.data.call_formats import Call
from burnish.data.table import Row
from burnish.errors import BurnishError
from burnish.rl.env_settings import EnvSettings
from burnish.rl.toolbox import Toolbox
from burnish.rl.tools import Tool


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


@dataclass
class Point:
    x: int
    title: str


def measure(
    name: str,
    sizes: list[float],
    unit: Unit,
    mode: Literal["fast", "slow"] = "fast",
    limit: int | None = None,
    key: int | str = 0,
    side: str = "left",
    span: tuple[int, float] = (0, 1.0),
    extra: dict[str, bool] | None = None,
) -> dict:
    """Measures a thing.

    It takes a while.

    Args:
        name: What it is called,
            in full.
        sizes: Its sizes.
        unit: Of the sizes.
        mode: How.
        limit: At most.
        key: Any.
        side: Which. (choices: ["left", "right"])
        span: From and to.
        extra: More.

    Returns:
        The result.
    """


@pytest.mark.peer
def test_a_schema_is_the_one_that_transformers_makes_in_the_same_order():
    utils = pytest.importorskip("transformers.utils")
    assert repr(Tool.of(measure, "measure").schema) == repr(utils.get_json_schema(measure))


def test_arguments_arrive_in_the_types_of_their_hints():
    def move(to: Point, unit: Unit, times: int = 1):
        """Moves."""

    tool = Tool.of(move, "move")
    assert tool.schema["function"]["parameters"]["properties"]["to"]["properties"]["title"] == {"type": "string"}
    checked = tool.checked({"to": {"x": "3", "title": "a"}, "unit": "m"})
    assert checked == {"to": Point(3, "a"), "unit": Unit.METRE}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a"}, "needs the argument.*sizes"),
        ({"name": "a", "sizes": [], "unit": "m", "self": 1}, "has no argument"),
        ({"name": "a", "sizes": ["big"], "unit": "m"}, "sizes is wrong"),
        ({"name": "a", "sizes": [], "unit": "yard"}, "unit is wrong"),
    ],
)
def test_wrong_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        Tool.of(measure, "measure").checked(arguments)


def toolbox(folder, source, *names, **settings):
    (folder / "tools.py").write_text("import asyncio, threading, time\n" + source)
    return Toolbox(EnvSettings(tools=[f"{folder / 'tools.py'}:{name}" for name in names], **settings))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a: int): pass", "needs a docstring"),
        ("def f(a): 'Does.'", '"a" of the tool "f" needs a type hint'),
        ("def f(*a: int): 'Does.'", "cannot be given by its name"),
        ("def f(a: threading.Thread): 'Does.'", "cannot write in JSON"),
        ("def f(a: 'Missing'): 'Does.'", "cannot be read"),
        ("f = 3", 'has no function "f"'),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused(tmp_path, source, message):
    with pytest.raises(BurnishError, match=message):
        toolbox(tmp_path, source, "f")


MEETING = """
barrier = threading.Barrier(4)

def meet() -> int:
    '''Returns only once four calls are under way.'''
    return barrier.wait(5)

async def meet_later() -> int:
    '''The same.'''
    return await asyncio.to_thread(meet)
"""


def test_the_calls_of_a_turn_and_of_several_episodes_run_side_by_side_and_share_their_file(tmp_path):
    tools = toolbox(tmp_path, MEETING, "meet", "meet_later")
    started = [tools.start([Call("meet", {}), Call("meet_later", {})], None) for _ in range(2)]
    assert sorted(answer.text for turn in started for answer in turn.result()) == list("0123")


ENDLESS = """
ended = threading.Event()

def spin() -> str:
    '''Never returns.'''
    try:
        while True:
            pass
    finally:
        ended.set()

async def sleep() -> str:
    '''Nor does this.'''
    try:
        await asyncio.sleep(1000)
    finally:
        ended.set()
"""


@pytest.mark.parametrize("name", ["spin", "sleep"])
def test_an_overdue_call_is_answered_and_stopped(tmp_path, name):
    tools = toolbox(tmp_path, ENDLESS, name, timeout=0.2)
    (answer,) = tools.start([Call(name, {})], None).result()
    assert answer == (f"Error: {name} gave no answer within 0.2 seconds", "timeout")
    (module,) = tools.modules.values()
    assert isinstance(module.ended, threading.Event) and module.ended.wait(10)


STACK = """
class Stack:
    async def reset(self): self.items = []

    def push(self, item: str, seconds: float) -> list:
        '''Adds an item.'''
        time.sleep(seconds)
        self.items.append(item)
        return self.items

    @property
    def size(self): return 1 / 0
"""


DATABASE = """
import sqlite3

class Database:
    def reset(self): self.connection = sqlite3.connect(":memory:")

    def query(self, sql: str) -> list:
        '''Runs a query.'''
        while not sql:
            time.sleep(0.01)
        return self.connection.execute(sql).fetchall()
"""


def test_an_environment_keeps_its_thread_through_a_timeout_and_ends_it_when_dropped(tmp_path):
    tools = toolbox(tmp_path, DATABASE, name=f"{tmp_path / 'tools.py'}:Database", timeout=0.5)
    before = set(threading.enumerate())
    environment, _ = tools.new_environment(Row({}, "row 1"))
    (thread,) = set(threading.enumerate()) - before
    calls = [Call("query", {"sql": sql}) for sql in ("select 1", "", "select 2")]
    answers = tools.start(calls, environment).result()
    assert [answer.failure or answer.text for answer in answers] == ["[(1,)]", "timeout", "[(2,)]"]

    del environment
    for _ in range(100):
        gc.collect()
        thread.join(0.1)
        if not thread.is_alive():
            break
    assert not thread.is_alive()


def test_choices_in_a_docstring_are_checked():
    tool = Tool.of(measure, "measure")
    with pytest.raises(ValueError, match="must be one of"):
        tool.checked({"side": "up"} | dict.fromkeys(tool.schema["function"]["parameters"]["required"]))


def test_the_calls_to_an_environment_keep_their_order(tmp_path):
    tools = toolbox(tmp_path, STACK, name=f"{tmp_path / 'tools.py'}:Stack")
    environment, observation = tools.new_environment(Row({"unread": 1}, "row 1"))
    calls = [Call("push", {"item": "a", "seconds": 0.1}), Call("push", {"item": "\ud800", "seconds": 0})]
    answers = tools.start(calls, environment).result()
    assert (observation, environment.instance.items) == ("", ["a", "\ud800"])
    assert [answer.failure for answer in answers] == [None, None]
    assert [schema["function"]["name"] for schema in tools.schemas] == ["push"]
