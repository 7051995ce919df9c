"""Reads the tool calls in a model's turn, in the format of its family.

What a model writes is data: it is parsed, and never evaluated. To add a format, write a parser for what stands between
its marks, and give it a line in `CALL_FORMATS`.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from burnish.data.literals import literal


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class MalformedCall(NamedTuple):
    reason: str


@dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str | None
    """Without one, a call runs to the next opening or to the end of the turn."""
    parse: Callable[[str], list[Call]]
    """Reads what stands between the marks, or raises a ValueError."""
    bare: re.Pattern[str] | None = None
    """A turn that begins like this is a call, though it lacks the opening."""
    values_are_text: bool = False
    """Whether only a tool's schema tells the number 1 from the text "1"."""

    def read(self, turn: str, tools: Sequence[Mapping[str, Any]] = ()) -> tuple[str, list[Call | MalformedCall]]:
        """The turn's words and its calls. The text of a malformed call stays among the words."""
        if self.bare is not None and self.bare.match(turn):
            turn = self.opening + turn
        words, *pieces = turn.split(self.opening)
        calls: list[Call | MalformedCall] = []
        for piece in pieces:
            try:
                body, after = self._enclosed(piece)
                calls += [self._typed(call, tools) for call in _checked(self.parse(body.strip()))]
                words += after
            except (ValueError, RecursionError) as error:
                calls.append(MalformedCall(str(error)))
                words += self.opening + piece
        return words.strip(), calls

    def _enclosed(self, piece: str) -> tuple[str, str]:
        if self.closing is None:
            return piece, ""
        body, found, after = piece.partition(self.closing)
        if not found:
            raise ValueError(f"it does not end with {self.closing}")
        return body, after

    def _typed(self, call: Call, tools: Sequence[Mapping[str, Any]]) -> Call:
        schemas = [tool["function"] for tool in tools if tool["function"]["name"] == call.name]
        if not self.values_are_text or not schemas:
            return call
        properties = schemas[0]["parameters"]["properties"]
        return Call(
            call.name, {name: _value_of(text, properties.get(name, {})) for name, text in call.arguments.items()}
        )


def _value_of(text: str, schema: Mapping[str, Any]) -> Any:
    if schema.get("nullable") and text in ("null", "None"):
        return None
    value = None if "string" in schema.get("type", "") else literal(text)
    return text if value is None else value


def _checked(calls: list[Call]) -> list[Call]:
    """The calls as JSON holds them, so that any log can."""
    if not calls:
        raise ValueError("it is empty")
    try:
        encoded = json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
    except TypeError as error:
        raise ValueError(error) from None
    return [Call(name, arguments) for name, arguments in json.loads(encoded)]


# {"name": "add", "arguments": {"a": 1}}, alone or in a list


def _parse_json(body: str) -> list[Call]:
    value = json.loads(body)
    return [_call_of(item) for item in (value if isinstance(value, list) else [value])]


def _call_of(item: Any) -> Call:
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError('it has no "name"')
    arguments = item.get("arguments", item.get("parameters", {}))
    if isinstance(arguments, str):  # OpenAI's interface gives them as a text, and models have learnt from it.
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")
    return Call(item["name"], arguments)


# add[ARGS]{"a": 1}


def _parse_mistral(body: str) -> list[Call]:
    if body.startswith(("[", "{")):  # Earlier models write a list in JSON.
        return _parse_json(body)
    head, found, arguments = body.partition("[ARGS]")
    if not found:
        raise ValueError("it has no [ARGS]")
    name, _, _ = head.partition("[CALL_ID]")
    return [_call_of({"name": name.strip(), "arguments": arguments})]


# <function=add><parameter=a>1</parameter></function>

_FUNCTION = re.compile(r"<function=(?P<name>[^>\n]+)>(?P<parameters>.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _parse_tags(body: str) -> list[Call]:
    function = _FUNCTION.fullmatch(body)
    if function is None:
        raise ValueError("it is no <function=NAME>")
    if _PARAMETER.sub("", function["parameters"]).strip():
        raise ValueError("it has text outside <parameter=NAME>")
    return [Call(function["name"], dict(_PARAMETER.findall(function["parameters"])))]


# call:add{a:1,unit:<|"|>cm<|"|>}

_GEMMA_CALL = re.compile(r"call:(?P<name>[^{]+)(?P<arguments>\{.*)", re.DOTALL)
_GEMMA_TOKEN = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s,:{}\[\]<]+)(?=\s*:)|None', re.DOTALL)


def _parse_gemma(body: str) -> list[Call]:
    def as_json(token: re.Match[str]) -> str:
        return json.dumps(token["key"] or token["text"])  # None has neither, and so becomes null.

    call = _GEMMA_CALL.fullmatch(body)
    if call is None:
        raise ValueError("it is no call:NAME{...}")
    return [_call_of({"name": call["name"], "arguments": _GEMMA_TOKEN.sub(as_json, call["arguments"])})]


# add(a=1), each on a line or all in a list

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _parse_python(body: str) -> list[Call]:
    source = _QUOTED.sub(lambda text: text[0].replace("\n", "\\n"), body)  # LFM2 leaves line breaks as they are.
    try:
        with warnings.catch_warnings(action="ignore"):  # An escape such as \d would be warned of.
            statements = _WithJsonWords().visit(ast.parse(source)).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(error) from None

    calls: list[Call] = []
    for statement in statements:
        expression = statement.value if isinstance(statement, ast.Expr) else statement
        calls += map(_call_in_python, expression.elts if isinstance(expression, ast.List) else [expression])
    return calls


def _call_in_python(node: ast.AST) -> Call:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise ValueError("it is no NAME(...)")
    if node.args or any(keyword.arg is None for keyword in node.keywords):
        raise ValueError("each argument needs its name")
    try:
        return Call(node.func.id, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords})
    except (ValueError, TypeError):
        raise ValueError("each argument must be a plain value") from None


class _WithJsonWords(ast.NodeTransformer):
    """Templates write values by `tojson`, so a model spells true, false and null that way."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


_BARE_JSON = re.compile(r'\s*\{(?=.*"name")(?=.*"(parameters|arguments)")', re.DOTALL)

CALL_FORMATS = {
    "Hermes": CallFormat("<tool_call>", "</tool_call>", _parse_json),  # Also Qwen 2.5 and 3, SmolLM3 and Granite 4.
    "Qwen3.5": CallFormat("<tool_call>", "</tool_call>", _parse_tags, values_are_text=True),
    "Mistral": CallFormat("[TOOL_CALLS]", None, _parse_mistral),
    "Gemma 4": CallFormat("<|tool_call>", "<tool_call|>", _parse_gemma),
    "LFM2": CallFormat("<|tool_call_start|>", "<|tool_call_end|>", _parse_python),
    "OLMo 3": CallFormat("<function_calls>", "</function_calls>", _parse_python),
    "Granite 3": CallFormat("<|tool_call|>", None, _parse_json),
    "Llama 3": CallFormat("<|python_tag|>", None, _parse_json, bare=_BARE_JSON),
}
