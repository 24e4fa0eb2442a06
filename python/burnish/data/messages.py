"""A cell as text or as chat messages, whichever way its author spelled them."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from burnish.data.limits import parse_json
from burnish.data.rows import Row, RowError, cell, required_cell

Message: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Message]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
CHAT_COLUMNS = ("messages", "conversations")


def read_content(row: Row, name: str, *, tool_calls: bool = True) -> Content:
    """`tool_calls` is whether the chat template writes them. If not, ShareGPT's function calls stay text."""
    value = required_cell(row, name)
    if name in CHAT_COLUMNS:
        value = _parse_json(value, name)
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise RowError(
            f"has {value!r:.60} in `{name}`, which is not text or a list of messages. Quote numbers."
        )
    if not value:
        raise RowError(f"has no messages in `{name}`. Fill it in or remove the row.")
    return [_read_message(message, name, tool_calls) for message in value]


def doubts(content: Content, name: str) -> Iterator[str]:
    """What can be trained on, but is unlikely to be meant."""
    if isinstance(content, str):
        if not content.strip():
            yield f"`{name}` is empty."
        return
    for message in content:
        if message["role"] not in KNOWN_ROLES:
            yield f"a message in `{name}` has a role other than system, user, assistant and tool."
        elif message["role"] != "system" and not (message["content"] or message.get("tool_calls")):
            yield f"a message in `{name}` is empty."


def _read_message(given: Any, name: str, tool_calls: bool) -> Message:
    # Arrow gives each message every key that any message has, with None for those it lacks.
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {str(key).lower(): value for key, value in fields if value is not None}
    if "from" in message:
        message["role"] = message.pop("from")
    if "value" in message:
        message["content"] = message.pop("value")
    if message.get("tool_calls"):
        message.setdefault("content", "")
    if not isinstance(message.get("role"), str) or not _is_text(message.get("content")):
        raise RowError(
            f"has {given!r:.80} in `{name}`. Each message needs a `role`, and text as its `content`."
        )
    role = message["role"].strip().lower()
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if role == "function_call" and tool_calls:
        calls = _parse_json(message["content"], "function_call")
        calls = calls if isinstance(calls, list) else [calls]
        message.update(content="", tool_calls=[{"type": "function", "function": call} for call in calls])
    return message


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and part.get("type") == "text" for part in content)
    return isinstance(content, str)


def template_options(row: Row) -> dict[str, Any]:
    """What a row hands to the chat template. `enable_thinking` is a column in verl's files."""
    options = {"tools": _parse_json(cell(row, "tools") or None, "tools") or None}
    if (thinking := cell(row, "enable_thinking")) is not None:
        options["enable_thinking"] = thinking
    given = _parse_json(cell(row, "chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(given, Mapping):
        raise RowError(f"needs a dict in `chat_template_kwargs`, but has {given!r:.60}.")
    return options | dict(given)


def _parse_json(value: Any, name: str) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(f"has a `{name}` that is not valid JSON: {error}.") from None


def joined(prompt: Content, answer: Content) -> Content:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    if isinstance(prompt, list) and isinstance(answer, list):
        return prompt + answer
    raise RowError("mixes plain text with lists of messages. Write its prompt and answers in the same form.")
