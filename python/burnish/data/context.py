"""Reads the columns that accompany a prompt or a chat: `system`, `history` and chat template arguments."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from burnish.data.messages import Content, Message, is_system, parsed, read_content, roles_and_texts, text_of
from burnish.data.rows import Row, RowError, filled_cell
from burnish.data.tools import from_json, lists_tools, read_tools, tools_of

TEMPLATE_COLUMNS = ("tools", "functions", "documents", "chat_template_kwargs", "enable_thinking")
# A line may also begin after a special token or a label such as "User:", and end at a special token.
_LINE_START = re.compile(r"(^|[>\]])[ #]*(\w+:)?\s*\Z", re.MULTILINE)
_LINE_END = re.compile(r" *($|[<\[])|(?<=[.!?])\s", re.MULTILINE)


def with_context(row: Row, content: Content, unchecked: Collection[str] = ()) -> Content:
    """Prepends the row's `system` and `history` to a prompt or a chat, as LLaMA-Factory does.

    What `content` already includes is not added again. Plain text has no place for these columns or for
    `tools`, so it must already include all of them except the `unchecked` ones.
    """
    if isinstance(content, str):
        for column in ("system", "history", "tools"):
            if column not in unchecked and not _is_in_text(row, column, content):
                raise RowError(
                    f"has `{column}` beside plain text, which has no place for it. Make the row a chat, as "
                    "--dataset_prompt_format '{prompt}' or burnish.data.map_columns does, or remove or "
                    "rename the column."
                )
        return content
    if history := _read_history(row):
        start, own = is_system(content[0]), is_system(history[0])
        turns, chat = history[own:], content[start:]
        if roles_and_texts(chat[: len(turns)]) != roles_and_texts(turns) and not _has_messages(
            text_of(content[0]), turns
        ):
            if turns[-1]["role"] == "user":
                raise RowError("has a `history` that ends in a question. End it with an answer.")
            content = content[:start] + turns + chat
        content = _with_system(history[:own], content, "history")
    return _with_system(_read_system(row), content, "system")


def template_options(row: Row, content: Content) -> dict[str, Any]:
    """Returns the arguments that a row passes to the chat template. verl has an `enable_thinking` column."""
    if isinstance(content, str):
        return {}
    given = from_json(filled_cell(row, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, Mapping):
        raise RowError(f"needs a dict in `chat_template_kwargs`, but has {given!r:.60}.")
    thinking = filled_cell(row, "enable_thinking")
    if isinstance(thinking, str):  # A CSV file gives it as text.
        thinking = from_json(thinking.lower(), "enable_thinking")
    options = {
        "tools": tools_of(row) or None,
        "documents": filled_cell(row, "documents"),
        "enable_thinking": thinking,
    }
    return {name: value for each in (options, given) for name, value in each.items() if value is not None}


def has_lines(text: str, part: str) -> bool:
    """Whether `part` is in `text` as whole lines, or as whole sentences at the start of a line."""
    part = part.strip()
    at = text.find(part)
    while at >= 0:
        if _LINE_END.match(text, at + len(part)) and _LINE_START.search(text, max(at - 40, 0), at):
            return True
        at = text.find(part, at + 1)
    return not part


def _has_messages(text: str, messages: list[Message]) -> bool:
    return all(has_lines(text, text_of(message)) for message in messages)


def _is_in_text(row: Row, column: str, text: str) -> bool:
    if (given := filled_cell(row, column)) is None:
        return True
    if column == "tools":
        return lists_tools(text, read_tools(given))
    return _has_messages(text, _read_system(row) if column == "system" else _read_history(row))


def _with_system(system: list[Message], chat: list[Message], column: str) -> list[Message]:
    if _has_messages(text_of(chat[0]), system):
        return chat
    if is_system(chat[0]):
        raise RowError(f"has one system message in `{column}` and another in its chat. Remove one of them.")
    return system + chat


def _read_system(row: Row) -> list[Message]:
    """Reads the `system` column, which holds a message's content, a message, or a list of one message."""
    if (given := filled_cell(row, "system")) is None:
        return []
    first = given[0] if isinstance(given, list) else given
    if not isinstance(first, Mapping) or "text" in first:
        given = {"role": "system", "content": [given] if isinstance(given, Mapping) else given}
    messages = _as_messages(given, "system")
    if len(messages) > 1 or not is_system(messages[0]):
        raise RowError(f"needs text or one system message in `system`, but has {given!r:.60}.")
    return messages


def _read_history(row: Row) -> list[Message]:
    """Reads the `history` column, which holds messages or [question, answer] pairs."""
    if not (given := parsed(filled_cell(row, "history"), "history")):
        return []
    if not isinstance(given, list | tuple):
        raise RowError(
            f"needs messages or [question, answer] pairs in `history`, but has {given!r:.60}. Write it in "
            "that form, or remove or rename the column."
        )
    messages: list[Any] = []
    for item in given:
        pair = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(pair, list | tuple) and len(pair) == 2:
            messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            messages.append(item)
    return _as_messages(messages, "history")


def _as_messages(given: Any, name: str) -> list[Message]:
    messages = read_content({name: given}, name)
    assert isinstance(messages, list)
    return messages
