"""Writes conversations with a tokenizer's chat template, and finds the assistant's turns in them."""

import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from itertools import compress
from typing import Any

from jinja2 import TemplateError

from burnish.data.messages import Content, Message, doubts, read_content
from burnish.data.rows import Row, RowError
from burnish.data.storage import Tokens
from burnish.data.tokens import Piece, Text, shared_length
from burnish.notices import notice

COMMON_ROLES = ("user", "assistant")
PROBE = "Burnish probe"
NEVER_STOPS = "so the model cannot learn to stop."


class Writer:
    """Turns a row's text or messages into the pieces that the tokenizer encodes.

    `warn` is told what is doubtful. By default each such thing is said once.
    """

    def __init__(self, tokenizer: Any, warn: Callable[[str], None] | None = None) -> None:
        self._tokenizer = tokenizer
        self._warn = warn or cache(notice)

    def read(self, row: Row, name: str) -> Content:
        content = read_content(row, name, tool_calls=self._writes_tool_calls)
        for doubt in doubts(content, name):
            self._warn(doubt)
        return content

    def prompt(self, content: Content, options: Mapping[str, Any], *, mark_assistant: bool = False) -> Piece:
        """What the model sees before it answers, written as `whole` writes it."""
        if isinstance(content, str):
            return Text(content)
        if mark_assistant and not self._marks_turns:
            return self._marked_turn_by_turn(content, options, open_ended=True)
        return self._chat(content, {**options, "add_generation_prompt": True})

    def whole(self, content: Content, options: Mapping[str, Any], *, mark_assistant: bool = False) -> Piece:
        """A finished text or conversation, which ends as the model should end it."""
        if isinstance(content, str):
            if mark_assistant:
                raise RowError("is plain text, so it has no assistant turns. Turn off assistant_only_loss.")
            return Text(content if content.endswith(self._end) else content + self._end)
        if not self._turn_ending_ids:
            self._warn(f"the chat template ends the assistant's turns with no special token, {NEVER_STOPS}")
        if options.get("tools") and "tools" not in self._template:
            self._warn("the chat template leaves out `tools`, so the model does not see them.")
        if not mark_assistant:
            return self._chat(content, options)
        if not any(message["role"] == "assistant" for message in content):
            raise RowError("has no assistant turn for assistant_only_loss to train on. Remove the row.")
        if self._marks_turns:
            return self._marked_by_template(content, options)
        return self._marked_turn_by_turn(content, options)

    @cached_property
    def _end(self) -> str:
        return self._tokenizer.eos_token or ""

    @cached_property
    def _template(self) -> str:
        template = self._tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @cached_property
    def _marks_turns(self) -> bool:
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self._template))

    @cached_property
    def _writes_tool_calls(self) -> bool:
        return "tool_calls" in self._template

    @cached_property
    def _turn_ending(self) -> str:
        """What the template writes after the assistant's words."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
        _, found, ending = self._render(chat, {}).rpartition(PROBE)
        if not found:
            raise RowError("is a chat, but the chat template leaves out the assistant's words. Use another.")
        return ending

    @cached_property
    def _turn_ending_ids(self) -> list[int]:
        """The special tokens in it."""
        added = self._tokenizer.get_added_vocab()
        return [added[token] for token in added if token.strip() and token in self._turn_ending]

    def _apply(self, messages: list[Message], options: Mapping[str, Any]) -> Any:
        if not self._template:
            raise RowError(
                "is a chat, but the tokenizer has no chat template. Use an instruction-tuned model, "
                "set chat_template_path or tokenizer.chat_template, or give plain text."
            )
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise RowError(f"was refused by the chat template: {error}") from error

    def _render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        return str(self._apply(messages, {**options, "tokenize": False}))

    def _chat(self, messages: list[Message], options: Mapping[str, Any]) -> Piece:
        text = self._render(messages, options)
        self._check_nothing_is_lost(messages, text)
        if getattr(self._tokenizer, "sanitize_control_tokens", False):
            # Only the tokenizer knows which parts of the text came from the row.
            return self._apply(messages, {**options, "return_dict": False}), None
        return Text(text, special_tokens=False)

    def _check_nothing_is_lost(self, messages: list[Message], text: str) -> None:
        for message in messages:
            role = message["role"]
            if message.get("tool_calls") and not self._writes_tool_calls:
                self._warn("the chat template leaves out tool calls, so the model does not see them.")
            # Templates may trim or quote a message, so only its first word is looked for.
            word = None if role in COMMON_ROLES else re.search(r"\w+", str(message["content"]))
            if word and word[0] not in text:
                self._warn(f"the chat template leaves out messages whose role is {role!r}.")

    def _marked_by_template(self, messages: list[Message], options: Mapping[str, Any]) -> Tokens:
        encoded = self._apply(
            messages, {**options, "return_dict": True, "return_assistant_tokens_mask": True}
        )
        marked = set(compress(encoded["input_ids"], encoded["assistant_masks"]))
        if not marked:
            raise RowError("has no token inside the chat template's {% generation %} blocks.")
        if self._turn_ending_ids and marked.isdisjoint(self._turn_ending_ids):
            self._warn(f"the chat template ends turns outside its {{% generation %}} blocks, {NEVER_STOPS}")
        return encoded["input_ids"], encoded["assistant_masks"]

    def _marked_turn_by_turn(
        self, messages: list[Message], options: Mapping[str, Any], *, open_ended: bool = False
    ) -> Text:
        """An assistant's turn is what the template adds to the prompt for that turn.

        Each is kept as it is written when it comes last, since that is how the model writes it: Qwen3's
        template strips the reasoning from earlier turns.
        """
        text, before, spans = "", "", []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            written = self._render(messages[: turn + 1], options)
            start = self._turn_start(messages[:turn], message, written, options)
            new = self._end_of(before, written)
            spans.append((len(text) + start - new, len(text) + len(written) - new))
            text, before = text + written[new:], written
        if open_ended or messages[-1]["role"] != "assistant":
            written = self._render(messages, {**options, "add_generation_prompt": open_ended})
            text += written[self._end_of(before, written) :]
        self._check_nothing_is_lost(messages, text)
        return Text(text, special_tokens=False, spans=spans)

    def _turn_start(
        self, history: list[Message], message: Message, written: str, options: Mapping[str, Any]
    ) -> int:
        if not history:
            return written.rfind(str(message["content"]).strip())
        prompt = self._render(history, {**options, "add_generation_prompt": True})
        if written.startswith(prompt):
            return len(prompt)
        start = shared_length(prompt, written)
        if start < len(self._render(history, options)):
            raise _inseparable()
        return start

    def _end_of(self, before: str, written: str) -> int:
        """Where in `written` the turns end that were earlier written as `before`."""
        if written.startswith(before):
            return len(before)
        ending = self._turn_ending
        turns = before.count(ending) if ending.strip() else 0
        parts = written.split(ending, turns) if turns else []
        if len(parts) <= turns:
            raise _inseparable()
        return len(written) - len(parts[-1])


def _inseparable() -> RowError:
    return RowError(
        "has assistant turns that cannot be found, because the chat template rewrites earlier ones. "
        "Put {% generation %} blocks in the template, or turn off assistant_only_loss."
    )
