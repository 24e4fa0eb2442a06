"""Parses the cells of a file: numbers that remember how they were typed, and chats in a CSV cell."""

import ast
import json
import re
from decimal import Decimal
from typing import Any, Self

from burnish.data.files import TOO_DEEP, check_depth, parse_json

TEXT_COLUMNS = ("text", "prompt", "completion", "chosen", "rejected")
_JSON_COLUMNS = ("messages", "conversations", "tools", "chat_template_kwargs")
# These names distinguish a header from a title, and a row from an object that holds the rows.
USUAL_COLUMNS = frozenset(
    (*TEXT_COLUMNS, *_JSON_COLUMNS, "input_ids", "question", "answer", "instruction", "response", "solution")
)

# These columns may also hold prose, so they are parsed only if they are valid JSON or Python.
_NESTED_COLUMNS = ("history", "reward_model", "extra_info")

_DICTS = re.compile(r"""\s*(\[\s*)?\{\s*(["'])""")
_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# numpy prints an array with white space in place of commas.
_STRING_OR_GAP = re.compile(
    r"""('[^'\\]*+(?:\\.[^'\\]*+)*'|"[^"\\]*+(?:\\.[^"\\]*+)*")|(?<=[])}'"])\s+(?=[\[{'"a])"""
)
_NUMPY_CALL = re.compile(r"array|np\.\w+")
_NUMPY_WORDS = {"nan": None, "np.True_": True, "np.False_": False}


class TypedFloat(float):
    """A float whose `str` is the text in the file, such as 1.10, in case it is used as text."""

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
    """Converts a number to text, and returns anything else unchanged. NaN is an empty cell, not a number."""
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
    """Returns None for an empty CSV cell and a list for a chat. Raises `ValueError` for a broken chat."""
    name, is_bracketed = column.lower(), text.lstrip().startswith(("[", "{"))
    if not is_bracketed:
        return text or None
    if name in _JSON_COLUMNS:
        return _parse_literal(text)
    dicts = _DICTS.match(text)
    # An answer may itself be a JSON object, so one counts as a message only in ShareGPT's pair columns.
    may_be_chat = dicts and (dicts[1] or dicts[2] == "'" or name in ("chosen", "rejected"))
    if not may_be_chat and name not in _NESTED_COLUMNS:
        return text
    try:
        value = _parse_literal(text)
    except ValueError:
        if _MESSAGE.match(text):
            raise
        return text
    return value if name in _NESTED_COLUMNS or is_chat(value) or is_chat([value]) else text


def _parse_literal(text: str) -> Any:
    """Parses JSON, or the `repr` of Python and numpy values that pandas writes."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        source = _STRING_OR_GAP.sub(lambda match: match[1] or ",", text.strip())
    try:
        value = _value_of(ast.parse(source, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, MemoryError):
        raise ValueError(TOO_DEEP) from None
    check_depth(value, text, 0, len(text))
    return value


def _value_of(node: ast.expr | None) -> Any:
    """Evaluates a literal without running any code. pandas' `nan` becomes None."""
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value_of, items))
        case ast.Dict(keys, values):
            return {str(_value_of(key)): _value_of(item) for key, item in zip(keys, values, strict=True)}
        case ast.Call(function, [argument]) if _NUMPY_CALL.fullmatch(ast.unparse(function)):
            return _value_of(argument)
    word = ast.unparse(node) if node else "**"
    if word not in _NUMPY_WORDS:
        raise ValueError("numpy has left out items" if word == "..." else f"{word:.40} is not a value")
    return _NUMPY_WORDS[word]
