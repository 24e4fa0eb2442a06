"""Reads a row's tool schemas and tool calls into the form that chat templates expect."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

from burnish.data.limits import parse_json
from burnish.data.rows import RowError

Tool: TypeAlias = dict[str, Any]


def from_json(value: Any, name: str) -> Any:
    """Parses JSON text, and returns any other value as it is."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(f"has a `{name}` that is not valid JSON: {error}.") from None


def read_tools(given: Any) -> list[Tool]:
    tools = from_json(given, "tools") or []
    return [_read_tool(tool) for tool in (tools if isinstance(tools, list | tuple) else [tools])]


def function_of(tool: Mapping[str, Any]) -> Tool:
    """A schema or a call, without OpenAI's `{"type": "function", "function": ...}` around it."""
    return dict(tool["function"] if isinstance(tool.get("function"), Mapping) else tool)


def read_calls(given: Any, *, null_filled: bool) -> list[Tool]:
    """Calls in OpenAI's form, with parsed arguments. `null_filled` is whether Arrow may have added keys."""
    calls = from_json(given, "tool_calls")
    null_filled = null_filled and not isinstance(given, str)
    return [_read_call(call, null_filled) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def without_nulls(value: Any) -> Any:
    """Arrow gives each dict every key that any dict in its column has, and fills the new ones with None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _read_tool(given: Any) -> Tool:
    if inspect.isroutine(given):
        from transformers.utils.chat_template_utils import get_json_schema  # slow to import

        return dict(get_json_schema(given))
    tool = from_json(given, "tools")
    if not isinstance(tool, Mapping):
        raise RowError(f"has {given!r:.60} in `tools`, which is not a tool's JSON schema.")
    # A schema has a null of its own only as a default or a constant. Any other null shows Arrow's filling.
    return dict(without_nulls(tool) if _has_stray_null(tool) else tool)


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, Mapping):
        items = (item for key, item in value.items() if key not in ("default", "const", "enum", "examples"))
        return any(item is None or _has_stray_null(item) for item in items)
    return hasattr(value, "tolist") or (isinstance(value, list) and any(map(_has_stray_null, value)))


def _read_call(given: Any, null_filled: bool) -> Tool:
    call = from_json(given, "tool_calls")
    function = function_of(call) if isinstance(call, Mapping) else {}
    if not isinstance(function.get("name"), str):
        raise RowError(f"has the tool call {given!r:.80}, which needs a `name` and `arguments`.")
    arguments: Any = next((function[key] for key in ("arguments", "parameters") if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = from_json(arguments, "arguments")
    elif null_filled:
        arguments = without_nulls(arguments)
    function = {key: value for key, value in function.items() if value is not None and key != "parameters"}
    outer = {key: value for key, value in call.items() if value is not None and key in ("id", "type")}
    return outer | {"type": outer.get("type", "function"), "function": function | {"arguments": arguments}}
