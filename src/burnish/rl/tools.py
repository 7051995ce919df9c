"""A Python function as a tool: the schema that a model is shown, and the check of the arguments that it writes.

The schema is spelt as Transformers spells it, so an export gets the same prompt from `apply_chat_template(tools=...)`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_type_hints

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from burnish.errors import BurnishError, brief, listing

Schema = dict[str, Any]

_CHOICES = re.compile(r"\(choices:\s*(.*?)\)\s*$", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    _types: Mapping[str, TypeAdapter[Any]]
    """By the name of a parameter."""

    @staticmethod
    def of(function: Callable[..., Any], name: str, is_method: bool = False) -> "Tool":
        """A method's first parameter is its object."""
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        if not docstring.description:
            raise BurnishError(f'The tool "{name}" needs a docstring, which tells the model what it does.')
        parameters = list(inspect.signature(function).parameters.values())[1 if is_method else 0 :]
        hints = _hints(function, name)
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}

        types = {}
        properties = {}
        for parameter in parameters:
            types[parameter.name], schema = _type_of(parameter, hints, name)
            description, choices = _split_choices(descriptions.get(parameter.name) or "", name)
            properties[parameter.name] = _described(schema | choices, description)
        all_parameters: Schema = {"type": "object", "properties": properties}
        if required := [parameter.name for parameter in parameters if parameter.default is parameter.empty]:
            all_parameters["required"] = required

        described = {"name": name, "description": docstring.description.strip(), "parameters": all_parameters}
        with suppress(KeyError, PydanticUserError, RecursionError):  # Whatever it returns becomes text.
            returned = _schema_of(TypeAdapter(hints["return"]))
            described["return"] = _described(returned, docstring.returns.description if docstring.returns else None)
        return Tool(name, {"type": "function", "function": described}, types)

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in the types of their hints. A ValueError says, for the model to read, what is wrong."""
        if unknown := [name for name in arguments if name not in self._types]:
            raise ValueError(f"{self.name} has no argument {brief(unknown[0])}. It takes: {listing(self._types)}")
        required = self.schema["function"]["parameters"].get("required", [])
        if missing := [name for name in required if name not in arguments]:
            raise ValueError(f"{self.name} needs the argument {listing(missing)}")

        checked = {}
        for name, value in arguments.items():
            try:
                checked[name] = self._types[name].validate_python(value)
            except ValidationError as error:
                raise ValueError(f"the argument {name} is wrong. {error.errors()[0]['msg']}") from None
            choices = self.schema["function"]["parameters"]["properties"][name].get("enum")
            if choices is not None and value is not None and str(value) not in map(str, choices):
                raise ValueError(f"the argument {name} is wrong. It must be one of: {listing(choices)}")
        return checked


def _hints(function: Callable[..., Any], name: str) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError) as error:
        raise BurnishError(f'The type hints of the tool "{name}" cannot be read: {error}.') from None


def _type_of(parameter: inspect.Parameter, hints: Mapping[str, Any], tool: str) -> tuple[TypeAdapter[Any], Schema]:
    subject = f'The parameter "{parameter.name}" of the tool "{tool}"'
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise BurnishError(f"{subject} cannot be given by its name, which is how a model gives each argument.")
    if parameter.name not in hints:
        raise BurnishError(f"{subject} needs a type hint, as in `{parameter.name}: str`.")
    try:
        adapter = TypeAdapter(hints[parameter.name])
        return adapter, _schema_of(adapter)
    except (PydanticUserError, RecursionError):
        raise BurnishError(
            f"{subject} has the type {hints[parameter.name]}, which a model cannot write in JSON. "
            "Use texts, numbers, truth values, and lists, dictionaries or dataclasses of those."
        ) from None


def _split_choices(description: str, tool: str) -> tuple[str, Schema]:
    """As in Transformers, a parameter's description may end in (choices: ["a", "b"])."""
    match = _CHOICES.search(description)
    if match is None:
        return description, {}
    try:
        return description[: match.start()], {"enum": TypeAdapter(list[Any]).validate_json(match[1])}
    except ValidationError:
        raise BurnishError(f'The tool "{tool}" has {brief(match[0])}, which should hold a list in JSON.') from None


def _described(schema: Schema, description: str | None) -> Schema:
    return schema | {"description": " ".join(description.split())} if description else schema


def _schema_of(adapter: TypeAdapter[Any]) -> Schema:
    schema = adapter.json_schema()
    return _plain(schema, definitions=schema.pop("$defs", {}))


def _plain(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """Pydantic's schema without titles and references, and with unions in the form that chat templates read."""
    if "$ref" in schema:
        return _plain(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return _union([_plain(option, definitions) for option in schema["anyOf"]])

    plain = {"type": schema["type"]} if "type" in schema else {}
    for key, value in schema.items():
        if key == "properties":
            plain[key] = {name: _plain(inner, definitions) for name, inner in value.items()}
        elif key == "prefixItems":
            plain[key] = [_plain(inner, definitions) for inner in value]
        elif key in ("items", "additionalProperties"):
            if isinstance(value, dict) and value:  # Anything else allows everything, or is checked anyway.
                plain[key] = _plain(value, definitions)
        elif key == "const":
            plain["enum"] = [value]
        elif key != "title" and not (key in ("minItems", "maxItems") and "prefixItems" in schema):
            plain[key] = value
    return plain


def _union(options: list[Schema]) -> Schema:
    real = [option for option in options if option != {"type": "null"}]
    if len(real) == 1:
        union = real[0]
    elif all(option.keys() == {"type"} for option in real):
        union = {"type": sorted(option["type"] for option in real)}
    else:
        union = {"anyOf": real}
    return union | {"nullable": True} if len(real) < len(options) else union
