"""Reads a cell as text or as chat messages, in the formats of TRL, OpenAI and ShareGPT.

It also finds a prompt that its answers repeat, so that the prompt is used only once.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from burnish.data.cells import as_text, read_cell
from burnish.data.rows import Row, RowError, find_column, required_cell
from burnish.data.tools import NullFilled, from_json, has_undeclared_null, read_calls

Message: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Message]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
CHAT_COLUMNS = ("messages", "conversations")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# OpenAI, axolotl and verl use these keys to say whether a message is trained on. All become `weight`.
WEIGHT_KEYS = ("weight", "train", "training", "loss_mask", "loss")
UNSUPPORTED_KEYS = ("train_detail", "training_detail", "image", "images", "audio", "video")
# While messages are compared and split, this text stands for an image among their parts.
IMAGE = "\ue000image\ue000"
# This matches the end of a prompt that asks for its answer, such as "Answer:", "[/INST]" or
# "<|im_start|>assistant".
_ASKS_FOR_ANSWER = re.compile(r"(:|\[/INST\]|[|\uff5c]>\w*|_turn>\w*)\Z")
_TRAILING_THINK_TAGS = re.compile(r"(\s*</?think>)+\Z")
_REPEAT_ADVICE = "Leave only the answers there, or remove the prompt."


def read_content(row: Row, name: str, *, tool_calls: bool = True, from_arrow: bool = False) -> Content:
    """Reads a column. ShareGPT's function calls stay text unless the template can write `tool_calls`."""
    value = as_text(required_cell(row, name))
    if name in CHAT_COLUMNS:
        value = from_json(parsed(value, name), name)
    elif name == "prompt" and isinstance(value, str):
        value = chat_in(value, name) or value
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):  # ShareGPT's `chosen` and `rejected` are single messages.
        value = [value]
    if not isinstance(value, list | tuple):
        raise RowError(f"has {value!r:.60} in `{name}`, which is not text or a list of messages.")
    if not value:
        raise RowError(f"has no messages in `{name}`. Fill it in or remove the row.")

    def is_null_filled(function: str, arguments: Any) -> bool:
        # Arrow gives all messages the same keys, and pandas reads its lists as arrays.
        if len({frozenset(message) for message in value if isinstance(message, Mapping)}) > 1:
            return False
        is_array = hasattr(row[find_column(row, name) or name], "tolist")
        return from_arrow or is_array or has_undeclared_null(row, function, arguments)

    return [_read_message(message, name, tool_calls, is_null_filled) for message in value]


def parts_of(text: str) -> list[dict[str, str]]:
    """A message's text as the list of parts that a vision model's template reads."""
    pieces = list(filter(None, re.split(f"({IMAGE})", text))) or [""]
    return [{"type": "image"} if each == IMAGE else {"type": "text", "text": each} for each in pieces]


def parsed(value: Any, name: str) -> Any:
    """Parses a list or dict that is stored as text, in the same way as a CSV cell."""
    try:
        return read_cell("messages", value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError(f"has a `{name}` that is not valid JSON: {error}.") from None


def chat_in(text: str, name: str) -> Any:
    """Returns the messages that the text holds as JSON, or None if it holds none."""
    try:
        value = read_cell(name, text)
    except ValueError:
        return None
    return None if isinstance(value, str) else value


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def roles_and_texts(messages: list[Message]) -> list[tuple[str, str]]:
    """Returns the parts by which messages are compared."""
    return [(message["role"], text_of(message).strip()) for message in messages]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def with_text(message: Message, text: str) -> Message:
    """Returns the message with this text and without any separate reasoning."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": text}


def content_warnings(content: Content, name: str) -> Iterator[str]:
    """Yields a warning for anything that can be trained on but is probably a mistake."""
    if isinstance(content, str):
        if not content.strip():
            yield f"`{name}` is empty."
        return
    for message in content:
        if message["role"] not in KNOWN_ROLES:
            yield f"a message in `{name}` has a role other than system, user, assistant and tool."
        elif message["role"] != "system" and not (text_of(message) or message.get("tool_calls")):
            yield f"a message in `{name}` is empty."


def continues(prompt: Content, answer: Content) -> bool:
    """Whether the answer continues an assistant message that the prompt has started."""
    return isinstance(answer, list) and ends_in_answer(prompt) and answer[0]["role"] == "assistant"


def ends_in_answer(prompt: Content) -> bool:
    return isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def joined(prompt: Content, answer: Content) -> Content:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    if isinstance(prompt, str) or isinstance(answer, str):
        raise RowError(
            "mixes plain text with lists of messages. Write its prompt and answers in the same form."
        )
    if not continues(prompt, answer):
        return prompt + answer
    merged = prompt[-1] | answer[0] | {"content": text_of(prompt[-1]) + text_of(answer[0])}
    return [*prompt[:-1], merged, *answer[1:]]


def _read_message(given: Any, name: str, tool_calls: bool, is_null_filled: NullFilled) -> Message:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {str(key).lower(): value for key, value in fields if value is not None}
    for old, new in (("from", "role"), ("value", "content")):
        if old in message:
            message[new] = message.pop(old)
    if len(message) > 2 or "content" not in message:
        _read_other_keys(message, name, is_null_filled)
    if not isinstance(message.get("content"), str):
        message["content"] = as_text(message.get("content"))
    if not isinstance(message.get("role"), str) or not _is_text(message["content"]):
        raise RowError(
            f"has {given!r:.80} in `{name}`. Each message needs a `role`, and text as its `content`."
        )
    role = message["role"].strip().lower()
    message["role"] = SHAREGPT_ROLES.get(role, role)
    if role == "function_call" and tool_calls:
        calls = read_calls(from_json(text_of(message), "function_call"))
        message.update(content="", tool_calls=calls)
    return message


def _read_other_keys(message: Message, name: str, is_null_filled: NullFilled) -> None:
    for key, value in message.items():
        if hasattr(value, "tolist"):  # pandas reads nested lists as arrays.
            message[key] = value.tolist()
    if key := next((key for key in UNSUPPORTED_KEYS if message.get(key)), ""):
        raise RowError(f"has a message with `{key}` in `{name}`, which Burnish cannot use. Remove the key.")
    given = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    if calls := next((read_calls(each, is_null_filled) for each in given if each), None):
        message["tool_calls"] = calls
    if calls or reasoning_of(message):
        message.setdefault("content", "")
    weights = [message.pop(key) for key in WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1) for weight in weights):
        raise RowError(f"has a message in `{name}` whose weight is {weights[0]!r:.40}. It must be 0 or 1.")
    if weights:
        message["weight"] = int(all(weights))


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
            for part in content
        )
    return isinstance(content, str)


def split_chat(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """Returns the prompt and the answer, keeping any messages that both have only in the prompt.

    Either may have a system message that the other lacks, and the answer may have earlier turns.
    """
    own, other = is_system(prompt[0]), is_system(answer[0])
    asked, chat = prompt[own:], answer[other:]
    lead = next((at for at, message in enumerate(chat) if message["role"] == "assistant"), len(chat))
    questions = roles_and_texts([message for message in chat[:lead] if message["role"] == "user"])
    continues_answer = ends_in_answer(prompt)
    if not (other or questions):
        started = text_of(prompt[-1]).strip() if continues_answer and not lead else ""
        if started and re.match(rf"\s*{re.escape(started)}(?!(?<=\w)\w)\s*\S", text_of(chat[0])):
            raise RowError(f"has an answer that repeats the prompt's started answer. {_REPEAT_ADVICE}")
        if not (asked and roles_and_texts(chat[:-1][: len(asked)]) == roles_and_texts(asked)):
            return prompt, answer
    if own and other and roles_and_texts(prompt[:1]) != roles_and_texts(answer[:1]):
        raise RowError("has one system message in its prompt and another in its answer. Remove one.")
    system = prompt[:own] or answer[:other]
    if not asked and chat[lead:]:
        return (system + chat[:lead], chat[lead:]) if other else (prompt, answer)
    wanted, found = roles_and_texts(asked), roles_and_texts(chat)
    for start in range(len(chat) - len(asked) + 1) if asked else ():
        end = start + len(asked)
        if found[start:end] == wanted and end < len(chat):
            return system + chat[:start] + asked, chat[end:]
        if continues_answer and found[start : end - 1] == wanted[:-1] and found[end - 1][0] == "assistant":
            started, text = text_of(asked[-1]), text_of(chat[end - 1])
            started = started if text.startswith(started) else started.rstrip()
            if text.startswith(started):
                rest = [chat[end - 1] | {"content": text[len(started) :]}, *chat[end:]]
                return [*system, *chat[:start], *asked[:-1], asked[-1] | {"content": started}], rest
    # A new question after a finished answer continues the chat.
    if prompt[-1]["role"] == "assistant" and not other and questions and questions[0] not in wanted:
        return prompt, answer
    raise RowError(
        f"has an answer that begins with a prompt of its own, unlike the row's prompt. {_REPEAT_ADVICE}"
    )


def split_text(prompt: str, answers: list[str], bos: str) -> tuple[str, list[str]]:
    """Returns the prompt and the answers, removing the prompt from the answers if they all repeat it.

    The copies may differ at the prompt's ends in spaces, the BOS token and think tags. A single completion
    may legitimately echo its prompt, so it counts as a repeat only if the prompt ends by asking for an
    answer. A pair also counts if both answers begin with the exact prompt, or if the prompt has several
    words.
    """
    body = prompt.lstrip().removeprefix(bos).strip()
    body = body[:-40] + _TRAILING_THINK_TAGS.sub("", body[-40:])
    texts = [answer.lstrip().removeprefix(bos).lstrip() for answer in answers]
    if not body or not all(text.startswith(body) for text in texts):
        return prompt, answers
    is_pair, rests = len(answers) > 1, [text[len(body) :] for text in texts]
    if is_pair and all(answer.startswith(prompt) for answer in answers):
        return prompt, [answer[len(prompt) :] for answer in answers]
    is_repeat = _ASKS_FOR_ANSWER.search(body[-40:]) or (is_pair and len(body.split()) > 1)
    if not (is_repeat and all(map(str.strip, rests))):
        return prompt, answers
    ending = prompt.partition(body)[2]
    ending = ending if all(rest.startswith(ending) for rest in rests) else ""
    return answers[0].removesuffix(rests[0]) + ending, [rest[len(ending) :] for rest in rests]
