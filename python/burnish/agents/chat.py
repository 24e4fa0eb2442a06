"""Reads the tool calls in a turn's tokens, and writes the tokens that give the model their results."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from burnish.agents.formats import Field, call_formats, response_template
from burnish.data.messages import Message
from burnish.data.rows import RowError
from burnish.data.template import ChatTemplate, Options, placeholder, sample_chat
from burnish.data.tokens import common_prefix_length
from burnish.data.tools import Tool, function_of
from burnish.errors import BurnishError

_NAME, _ARGUMENTS = "probe", {"text": placeholder("argument"), "count": 3}
_TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}}
_SCHEMA = {
    "type": "function",
    "function": {"name": _NAME, "parameters": {"type": "object", "properties": _TYPES}},
}
_CALL_ID = "123456789"  # Mistral's templates insist on nine characters.
# The tokenizer gets the text on each side of this apart.
_CUT = placeholder("cut")
_SET_TEMPLATE = "Use a model that was trained for tools, or set tokenizer.chat_template to one that does."


class ToolChat:
    """One tokenizer's conventions for tool calls. It has a copy, since it works on a thread of its own."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], stop_ids: Sequence[int]) -> None:
        if not tokenizer.chat_template:
            raise BurnishError(f"Tools need a chat template, and the tokenizer has none. {_SET_TEMPLATE}")
        self._tokenizer = tokenizer = copy.deepcopy(tokenizer)
        self._stop_ids = stop_ids
        self._options = {name: value for name, value in options.items() if name != "chat_template"}
        source = tokenizer.get_chat_template(options.get("chat_template"), tools=[{}])
        self._template = ChatTemplate(tokenizer, source, datetime.now())
        self._closing = cache(self._closing_of)
        self._needs_ids = False
        if not self._writes_results():
            self._needs_ids = True
            if not self._writes_results():
                raise BurnishError(
                    f"The chat template does not write tool calls and their results. {_SET_TEMPLATE}"
                )
        self._has_own_format = getattr(tokenizer, "response_template", None) is not None
        self._format = tokenizer.response_template if self._has_own_format else self._find_format()
        # Other added tokens, such as runs of spaces, are ordinary text.
        markup = [
            each.content
            for each in tokenizer.added_tokens_decoder.values()
            if each.special or each.content in source
        ]
        markup = [re.escape(text) for text in markup if len(text.strip()) > 1]
        self._markup_starts = re.compile(f"(?=(?:{'|'.join(markup)}))(.)" if markup else "(?!)(.)", re.DOTALL)

    def shows(self, tool: Tool) -> bool:
        """Whether the template lists tools in the prompt.

        A model that was trained on its tools needs no list.
        """
        plain = self._template.render(sample_chat("user"), self._options)
        return self._template.render(sample_chat("user"), {**self._options, "tools": [tool]}) != plain

    def parse(self, ids: list[int], prefix: list[int], tools: Sequence[Tool]) -> tuple[Message, bool]:
        """Returns a turn as a message, and whether it has a malformed call, which leaves it as plain text."""
        try:
            message = self._parsed(ids, prefix, self._format, tools)
        except (ValueError, TypeError):
            return {
                "role": "assistant",
                "content": self._tokenizer.decode(ids, skip_special_tokens=True),
            }, True
        calls = self._format["fields"].get("tool_calls", {})
        opening = calls.get("open_pattern", "").removeprefix(r"\n?").removeprefix("(?:")
        first_tag = re.match(r"<[^<>]+>", opening.replace("\\", ""))
        return message, bool(
            first_tag and not message.get("tool_calls") and first_tag[0] in message["content"]
        )

    def results_ids(
        self, results: Sequence[Message], last_token: int, row_options: Options | None = None
    ) -> list[int]:
        """The tokens between a turn that ended with `last_token` and the next turn.

        `row_options` are the row's own arguments for the template, such as `enable_thinking`.
        """
        as_text = [
            result | {key: self._as_text(result[key]) for key in ("name", "content")} for result in results
        ]
        closing = self._closing(as_text[0]["name"])
        first, *others = self._tail(as_text[0]["name"], as_text, row_options).split(_CUT)
        ids = self._encode(first)
        # A piece follows a special token, since a tokenizer may put a space before the start of a text.
        for piece in others:
            ids += self._encode(self._tokenizer.eos_token + piece)[1:]
        end = common_prefix_length(closing, ids)
        while end and not self._tokenizer.decode(ids[end - 1]).strip():
            end -= 1  # The model stops before the newline that ends its turn.
        if (
            last_token not in self._stop_ids
        ):  # A stop string has ended the turn, so the template's end is missing.
            return ids[end - (ids[end - 1] in self._stop_ids) :]
        # GLM's turn ends with the token that starts the result.
        return ids[end + (ids[end] in self._stop_ids) :]

    def _as_text(self, value: Any) -> str:
        """Marks a cut inside each special token in a result, so that it is tokenised as text."""
        if isinstance(value, list):  # Some templates would drop a list of text blocks.
            value = "".join(block["text"] for block in value)
        return self._markup_starts.sub(
            rf"\1{_CUT}", value.replace(_CUT, "").encode(errors="replace").decode()
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _render(self, name: str, results: Sequence[Message], options: Options | None = None) -> str:
        call: Tool = {"type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        if self._template.argument_form is str:
            call["function"]["arguments"] = json.dumps(_ARGUMENTS)
        if self._needs_ids:
            call["id"], results = _CALL_ID, [result | {"tool_call_id": _CALL_ID} for result in results]
        chat = [*sample_chat("user"), {"role": "assistant", "content": "", "tool_calls": [call]}, *results]
        return self._template.render(
            chat, {**self._options, **(options or {})}, generation_prompt=bool(results)
        )

    def _tail(self, name: str, results: Sequence[Message], options: Options | None = None) -> str:
        """What follows a sample call's argument. Earlier text may differ once results follow, as in Qwen3."""
        return self._render(name, results, options).partition(placeholder("argument"))[2]

    def _closing_of(self, name: str) -> list[int]:
        return self._encode(self._tail(name, []))

    def _writes_results(self) -> bool:
        try:
            return placeholder("result") in self._tail(
                _NAME, [{"role": "tool", "name": _NAME, "content": placeholder("result")}]
            )
        except RowError:
            return False

    def _find_format(self) -> dict[str, Any]:
        turn_end = "|".join(map(re.escape, self._tokenizer.convert_ids_to_tokens(list(self._stop_ids))))
        reply = self._render(_NAME, []).partition(placeholder(0))[2]
        reply = reply.rpartition("</think>")[2]
        wanted = [{"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}]
        # The sample starts with the end of the user's turn, which must not end the reply.
        sample = re.sub(rf"^.*?(?:{turn_end})(?=.*{placeholder('argument')})", "", reply, flags=re.DOTALL)
        for calls in call_formats(sample, turn_end):
            candidate = response_template(calls, turn_end)
            try:
                if (
                    self._tokenizer.parse_response(sample, candidate, prefix="", tools=[_SCHEMA]).get(
                        "tool_calls"
                    )
                    == wanted
                ):
                    return candidate
            except (ValueError, TypeError):
                continue
        raise BurnishError(
            f"Burnish does not know how the chat template writes a tool call: {reply.strip()[-200:]!r}. "
            "Describe it in tokenizer.response_template, as transformers' documentation of response parsing "
            "shows."
        )

    def _parsed(
        self, ids: list[int], prefix: list[int], format: dict[str, Any], tools: Sequence[Tool]
    ) -> Message:
        begun: str | list[int] = prefix
        if not self._has_own_format:
            begun = "<think>" * self._tokenizer.decode(prefix[-8:]).rstrip().endswith("<think>")
        message: Message = self._tokenizer.parse_response(ids, format, prefix=begun, tools=list(tools))
        message["content"] = (message.get("content") or "").removesuffix(self._tokenizer.eos_token)
        for call in message.get("tool_calls") or ():
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("the call has no name")
            if function.get("arguments") is None:
                function["arguments"] = {}
        calls = format["fields"].get("tool_calls", {})
        if message.get("tool_calls") and _is_unclosed(self._tokenizer.decode(ids), calls):
            raise ValueError("the call has no end")
        return message


def _is_unclosed(text: str, calls: Field) -> bool:
    """The parser takes what there is of tagged arguments, whereas it refuses JSON that was cut."""
    if calls.get("content") != "xml-inline":
        return False
    opening, closing = (
        calls.get(f"{end}_pattern") or re.escape(calls.get(end, "")) for end in ("open", "close")
    )
    return not re.search(closing, re.split(opening, text, flags=re.DOTALL)[-1], re.DOTALL)


def calls_of(message: Message) -> list[Tool]:
    return [function_of(call) for call in message.get("tool_calls") or ()]
