"""Values as files spell them: numbers that keep the text that was typed, and chats in a CSV cell."""

import ast
import json
import re
from decimal import Decimal
from typing import Any, Self

from burnish.data.limits import parse_json

TEXT_COLUMNS = ("text", "prompt", "completion", "chosen", "rejected")
_JSON_COLUMNS = ("messages", "conversations", "tools", "chat_template_kwargs")
# They tell a header from a title, and a row from an object that holds the rows.
USUAL_COLUMNS = frozenset(
    (*TEXT_COLUMNS, *_JSON_COLUMNS, "input_ids", "question", "answer", "instruction", "response", "solution")
)

_LIST_OF_DICTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_PYTHON_TOKEN = re.compile(
    r"""'[^'\\]*+(?:\\.[^'\\]*+)*'|"[^"\\]*+(?:\\.[^"\\]*+)*"|None|True|False|array\(|(?:,\s*dtype=\w+)?\)"""
    r"""|(?<=\})\s+(?=\{)"""
)
_JSON_WORDS = {"None": "null", "True": "true", "False": "false"}


class TypedFloat(float):
    """A number whose `str` is what the file has, such as 1.10, in case it is used as text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def parse_float(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


def as_text(value: Any) -> Any:
    """A number as text, and anything else as it is. NaN is an empty cell, not a number."""
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value == value
    return str(value) if is_number else value


def is_chat(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        keys = {str(key).lower() for key in item} if isinstance(item, dict) else set()
        return {"from", "value"} <= keys or (
            "role" in keys and not keys.isdisjoint(("content", "tool_calls"))
        )

    return isinstance(value, list) and any(map(is_message, value[:2]))


def read_cell(column: str, text: str) -> Any:
    """None for an empty CSV cell, and a list for a chat. Raises `ValueError` for a broken chat."""
    if column.lower() in _JSON_COLUMNS and text.lstrip().startswith(("[", "{")):
        return _parse_literal(text)
    if not _LIST_OF_DICTS.match(text):
        return text or None
    try:
        value = _parse_literal(text)
    except ValueError:
        if _MESSAGE.match(text):
            raise
        return text
    return value if is_chat(value) else text


def _parse_literal(text: str) -> Any:
    """JSON, or what pandas writes: the `repr` of a list, or that of a numpy array, which has no commas."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        return parse_json(_PYTHON_TOKEN.sub(_as_json, text))


def _as_json(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] not in "'\"":
        return "," if token.isspace() else _JSON_WORDS.get(token, "")
    try:
        return json.dumps(ast.literal_eval(token))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
