"""Reads a row's tool schemas and tool calls into the form that chat templates expect."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from burnish.data.files import parse_json
from burnish.data.rows import Row, RowError, filled_cell

Tool: TypeAlias = dict[str, Any]
# This takes a tool call's name and arguments, and says whether Arrow added the nulls in them.
NullFilled: TypeAlias = Callable[[str, Any], bool]


def from_json(value: Any, name: str) -> Any:
    """Parses JSON text, and returns any other value as it is."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(f"has a `{name}` that is not valid JSON: {error}.") from None


def read_tools(given: Any, name: str = "tools") -> list[Tool]:
    tools = from_json(given, name) or []
    return [_read_tool(tool, name) for tool in (tools if isinstance(tools, list | tuple) else [tools])]


def tools_of(row: Row) -> list[Tool]:
    """Returns the tools in the `tools` column and in `functions`, which is OpenAI's older name for it."""
    tools = read_tools(filled_cell(row, "tools"))
    for function in map(function_of, read_tools(filled_cell(row, "functions"), "functions")):
        if all(function_of(tool).get("name") != function.get("name") for tool in tools):
            tools.append({"type": "function", "function": function})
    return tools


def lists_tools(text: str, tools: list[Tool]) -> bool:
    """Whether the text has each tool's name and description, or its quoted name if it has no description."""

    def is_listed(function: Tool) -> bool:
        name, about = str(function.get("name", "")), str(function.get("description") or "").strip()
        if not about:
            return bool(re.search(f"['\"]{re.escape(name)}['\"]", text))
        quoted = (json.dumps(about), json.dumps(about, ensure_ascii=False), repr(about))
        return name in text and (about in text or any(each[1:-1] in text for each in quoted))

    return all(is_listed(function_of(tool)) for tool in tools)


def has_undeclared_null(row: Row, name: str, arguments: Any) -> bool:
    """Whether a call has a null for a parameter that its tool lacks, which shows that Arrow added it."""
    nulls = {key for key in arguments if arguments[key] is None} if isinstance(arguments, Mapping) else set()
    for function in map(function_of, tools_of(row) if nulls else ()):
        if function.get("name") == name and isinstance(schema := function.get("parameters"), Mapping):
            return bool(nulls - set(schema.get("properties", schema)))
    return False


def function_of(tool: Mapping[str, Any]) -> Tool:
    """Unwraps a schema or a call from OpenAI's `{"type": "function", "function": ...}`."""
    return dict(tool["function"] if isinstance(tool.get("function"), Mapping) else tool)


def read_calls(given: Any, is_null_filled: NullFilled | None = None) -> list[Tool]:
    """Returns tool calls in OpenAI's form, with their arguments parsed."""
    calls = from_json(given, "tool_calls")
    check = None if isinstance(given, str) else is_null_filled
    return [_read_call(call, check) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def without_nulls(value: Any) -> Any:
    """Removes the None values that Arrow adds when it gives every dict in a column the same keys."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _read_tool(given: Any, name: str) -> Tool:
    if inspect.isroutine(given):
        from transformers.utils.chat_template_utils import get_json_schema  # This is slow to import.

        return dict(get_json_schema(given))
    tool = from_json(given, name) if isinstance(given, str) and given.lstrip().startswith("{") else given
    if not isinstance(tool, Mapping):
        raise RowError(
            f"has {given!r:.60} in `{name}`, which is not a tool's JSON schema. "
            "Give schemas, or remove or rename the column."
        )
    # A schema has real nulls only as a default or a constant. Any other null was added by Arrow.
    return dict(without_nulls(tool) if _has_stray_null(tool) else tool)


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, Mapping):
        items = (item for key, item in value.items() if key not in ("default", "const", "enum", "examples"))
        return any(item is None or _has_stray_null(item) for item in items)
    return hasattr(value, "tolist") or (isinstance(value, list) and any(map(_has_stray_null, value)))


def _read_call(given: Any, is_null_filled: NullFilled | None) -> Tool:
    call = from_json(given, "tool_calls")
    function = function_of(call) if isinstance(call, Mapping) else {}
    if not isinstance(function.get("name"), str):
        raise RowError(f"has the tool call {given!r:.80}, which needs a `name` and `arguments`.")
    arguments: Any = next((function[key] for key in ("arguments", "parameters") if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = from_json(arguments, "arguments")
    elif is_null_filled and is_null_filled(function["name"], arguments):
        arguments = without_nulls(arguments)
    function = {key: value for key, value in function.items() if value is not None and key != "parameters"}
    outer = {key: value for key, value in call.items() if value is not None and key in ("id", "type")}
    return outer | {"type": outer.get("type", "function"), "function": function | {"arguments": arguments}}
