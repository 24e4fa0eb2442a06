"""Formats text and chats for the tokenizer, in the same way for training, generation and scoring."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from burnish.data.cache_keys import templates_of
from burnish.data.messages import (
    Content,
    Message,
    chat_in,
    content_warnings,
    ends_in_answer,
    read_content,
    reasoning_of,
    roles_and_texts,
    text_of,
    with_text,
)
from burnish.data.rows import Row, RowError
from burnish.data.template import ChatTemplate, Options, placeholder
from burnish.data.tokens import Span, Text, TokenizerInput, special_token_ids
from burnish.data.tools import lists_tools, read_tools
from burnish.data.turns import (
    LostTextError,
    Rendered,
    render_by_turn,
    render_chat,
    require_once,
    require_other_messages,
    with_placeholders,
    without_empty_thinking,
)
from burnish.notices import notice

NEVER_STOPS = "so the model cannot learn to stop."
MAX_CHECKED_SHAPES = 4096


class ChatFormatter:
    """Applies the chat template and special tokens to a row's text or messages.

    `warn` receives warnings, and by default prints each one once. `now` is the time for templates that write
    the date. Text that the template drops is an error if `strict`, and otherwise a warning. `from_arrow` says
    whether Arrow has added nulls to the rows.
    """

    def __init__(
        self,
        tokenizer: Any,
        warn: Callable[[str], None] | None = None,
        now: datetime | None = None,
        *,
        strict: bool = True,
        from_arrow: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._warn = warn or cache(notice)
        self._strict = strict
        self._from_arrow = from_arrow
        self.bos_token: str = tokenizer.bos_token or ""
        now = now or datetime.now()
        self._template_of = cache(lambda source: ChatTemplate(tokenizer, source, now))
        self._checked_shapes: set[int] = set()
        self.has_other_template = False  # A row or an option has given a template that the tokenizer lacks.

    def read(self, row: Row, name: str) -> Content:
        content = read_content(row, name, tool_calls=self._writes_tool_calls, from_arrow=self._from_arrow)
        for warning in content_warnings(content, name):
            self._warn(warning)
        return content

    def read_answer(self, row: Row, name: str, prompt: Content | None) -> Content:
        """Reads an answer. JSON text counts as a chat if it fits the prompt, and otherwise stays text."""
        answer = self.read(row, name)
        if isinstance(answer, str) and (given := chat_in(answer, name)):
            with suppress(RowError):
                chat = self.read({**row, name: given}, name)
                assert isinstance(chat, list)
                asked = (
                    [("user", prompt.strip())] if isinstance(prompt, str) else roles_and_texts(prompt or [])
                )
                if not asked or chat[0]["role"] == "assistant" or set(asked) & set(roles_and_texts(chat)):
                    return chat
        return answer

    def format_prompt(
        self, content: Content, options: Options, *, may_continue: bool = True, with_mask: bool = False
    ) -> TokenizerInput:
        """Formats what the model sees before it answers. With `may_continue`, a final answer is left open.

        With `with_mask`, the chat is rendered as `format_complete` renders one that needs a loss mask.
        """
        if isinstance(content, str):
            prefix, suffix = self._special_ids(content)
            return Text(content, prefix, [token for token in suffix if token != self._tokenizer.eos_token_id])
        template, messages, options = self._adapted(content, options)
        if may_continue and ends_in_answer(content):
            return Text(self._render_partial_answer(template, messages, options, with_mask))
        return self._tokenizer_input(
            template, messages, options, self._render(template, messages, options, True, with_mask)[0], True
        )

    def format_complete(
        self, content: Content, options: Options, *, assistant_only: bool = False, with_mask: bool = False
    ) -> TokenizerInput:
        """Formats a finished text or chat, ending it with the tokens at which the model should stop.

        With `with_mask`, the result has a loss mask that follows `assistant_only` and the messages' weights.
        """
        if isinstance(content, str):
            if assistant_only:
                raise RowError("is plain text, so it has no assistant turns. Turn off assistant_only_loss.")
            return self._plain(content)
        template, messages, options = self._adapted(list(map(self._without_end_token, content)), options)
        if assistant_only and not any(message["role"] == "assistant" for message in messages):
            raise RowError("has no assistant turn for assistant_only_loss to train on. Remove the row.")
        text, turns = self._render(template, messages, options, False, with_mask)
        if with_mask and _leaves_reasoning_out(template, messages, options, text, turns):
            with_thinking = self._render(
                template, messages, {"enable_thinking": True, **options}, False, True
            )
            turns = with_thinking[1] if with_thinking[0] == text else turns
        ends = [token for token in template.end_of_turn_tokens if token in template.last_ending]
        if not ends:
            self._warn(f"the chat template ends the assistant's turns with no special token, {NEVER_STOPS}")
        if not with_mask:
            return self._tokenizer_input(template, messages, options, text, False)
        if assistant_only and not any(start < end for start, end in turns):
            raise RowError("has no token inside the chat template's {% generation %} blocks.")
        if (
            assistant_only
            and ends
            and not any(token in text[start:end] for start, end in turns for token in ends)
        ):
            self._warn(f"the chat template ends turns outside its {{% generation %}} blocks, {NEVER_STOPS}")
        return Text(text, spans=_trained_spans(messages, turns, len(text), assistant_only))

    def is_templated(self, text: str) -> bool:
        """Whether the text already begins with the chat template's first token."""
        start_token = self._default.start_token if self._default else ""
        return bool(start_token) and text.lstrip().startswith(start_token)

    @cached_property
    def end_of_turn_tokens(self) -> list[str]:
        return self._default.end_of_turn_tokens if self._default else []

    @cached_property
    def _default(self) -> ChatTemplate | None:
        try:
            return self._template({})
        except RowError:
            return None

    @cached_property
    def _writes_tool_calls(self) -> bool:
        sources = templates_of(self._tokenizer)
        return any("tool_calls" in source and self._template_of(source).argument_form for source in sources)

    @cached_property
    def _end_tokens(self) -> tuple[str, ...]:
        return tuple(filter(None, [self._tokenizer.eos_token, *self.end_of_turn_tokens]))

    @cached_property
    def _added(self) -> tuple[list[int], list[int], str]:
        """The ids that the tokenizer adds before and after a text, and the former as a string."""
        prefix, suffix = special_token_ids(self._tokenizer)
        return prefix, suffix, "".join(self._tokenizer.convert_ids_to_tokens(prefix))

    def _template(self, options: Options) -> ChatTemplate:
        try:
            source = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        except ValueError:
            source = None
        if not source:
            raise RowError(
                "is a chat, but the tokenizer has no chat template. Use an instruction-tuned model, "
                "set chat_template_path or tokenizer.chat_template, or give plain text."
            )
        if options.get("chat_template") and source not in templates_of(self._tokenizer):
            self.has_other_template = True
        return self._template_of(source)

    def _adapted(self, chat: list[Message], options: Options) -> tuple[ChatTemplate, list[Message], Options]:
        tools = read_tools(options.get("tools"))
        options = {**options, "tools": None if lists_tools(text_of(chat[0]), tools) else tools}
        template = self._template(options)
        messages, adapted = template.adapted(chat, options)
        if options.get("tools") and "tools" not in adapted:
            self._warn(
                "the chat template has no place for `tools`, so they are listed in the system message. "
                "List them there when you serve the model too."
            )
        return template, messages, adapted

    def _special_ids(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the ids that the tokenizer would add around this text, unless it has them already."""
        prefix, suffix, start = self._added
        return [] if prefix and (
            text.lstrip().startswith(start) or self.is_templated(text)
        ) else prefix, suffix

    def _plain(self, text: str) -> Text:
        prefix, suffix = self._special_ids(text)
        chat_suffix = self._default.chat_suffix.strip() if self._default else ""
        if not text.rstrip().endswith(self._end_tokens) and not (
            chat_suffix and text.rstrip().removesuffix(chat_suffix).rstrip().endswith(self._end_tokens)
        ):
            text += self._tokenizer.eos_token or ""
        return Text(text, prefix, [token for token in suffix if token != self._tokenizer.eos_token_id])

    def _without_end_token(self, message: Message) -> Message:
        """Strips an end token that was saved with an answer, since the template adds one itself."""
        if message["role"] != "assistant" or not (text := text_of(message).rstrip()).endswith(
            self._end_tokens
        ):
            return message
        end = next(token for token in self._end_tokens if text.endswith(token))
        return message | {"content": text.removesuffix(end)}

    def _render_partial_answer(
        self, template: ChatTemplate, messages: list[Message], options: Options, with_mask: bool
    ) -> str:
        """Renders the chat up to the end of its last answer, with any spaces that the template keeps."""
        started, end = text_of(messages[-1]), placeholder("cut")
        if "<think>" in started and "</think>" not in started:
            # Templates handle only finished reasoning, and would insert an empty think block before this.
            text, _ = self._render(
                template, [*messages[:-1], with_text(messages[-1], end)], options, False, with_mask
            )
            return without_empty_thinking(text.partition(end)[0]) + started
        chat = [*messages[:-1], messages[-1] | {"content": f"{started}{end} "}]
        text, _, rest = self._render(template, chat, options, False, with_mask)[0].partition(end)
        return text if rest.startswith(" ") or not started.strip() else text.rstrip()

    def _render(
        self,
        template: ChatTemplate,
        messages: list[Message],
        options: Options,
        is_prompt: bool,
        with_mask: bool,
    ) -> Rendered:
        """Renders the chat, and checks that the template has dropped none of it."""
        render = render_chat
        if with_mask and template.with_block_markers:
            options = {**options, "chat_template": template.with_block_markers}
        elif with_mask:
            render = render_by_turn
        try:
            # Chats that differ only in their text render alike, so each shape is checked once with
            # placeholders.
            roles = [
                (each["role"], bool(each["content"].strip()), len(each.get("tool_calls", ())))
                for each in messages
            ]
            settings = [
                (name, bool(value) if name in ("tools", "documents") else str(value))
                for name, value in options.items()
            ]
            shape = hash((template, render, is_prompt, *roles, *settings))
            if shape not in self._checked_shapes:
                sample, required = with_placeholders(template, messages)
                if sample[-1].get("tool_calls"):
                    sample[-1]["content"] = ""
                for each in dict.fromkeys([render_chat, render]):
                    require_once(each(template, sample, options, is_prompt)[0], required)
                if len(self._checked_shapes) < MAX_CHECKED_SHAPES:
                    self._checked_shapes.add(shape)
            text, turns = render(template, messages, options, is_prompt)
            require_other_messages(template, messages, text)
        except LostTextError as error:
            if self._strict:
                raise
            self._warn(f"a text {str(error).partition('. ')[0]}.")
            return template.render(messages, options, generation_prompt=is_prompt), []
        return text, turns

    def _tokenizer_input(
        self, template: ChatTemplate, messages: list[Message], options: Options, text: str, is_prompt: bool
    ) -> TokenizerInput:
        if getattr(self._tokenizer, "sanitize_control_tokens", False) and text == template.render(
            messages, options, generation_prompt=is_prompt
        ):
            # Only the tokenizer knows which parts of the text came from the row.
            return template.apply(messages, options, add_generation_prompt=is_prompt, return_dict=False), None
        return Text(text)


def has_untrained_message(content: Content) -> bool:
    return isinstance(content, list) and any(message.get("weight") == 0 for message in content)


def _leaves_reasoning_out(
    template: ChatTemplate, messages: list[Message], options: Options, text: str, turns: list[Span]
) -> bool:
    """Whether reasoning falls outside the {% generation %} blocks, as it can when thinking is turned off."""
    if "enable_thinking" in options or "enable_thinking" not in template.source:
        return False
    answers = (message for message in messages if message["role"] == "assistant")
    return not any("</think>" in text[start:end] for start, end in turns) and any(
        reasoning_of(answer) or answer["content"].rpartition("</think>")[0].replace("<think>", "").strip()
        for answer in answers
    )


def _trained_spans(
    messages: list[Message], turns: list[Span], length: int, assistant_only: bool
) -> list[Span]:
    """Returns the spans to train on.

    A weight of 0 removes an assistant turn, or all that lies between two.
    """
    if not has_untrained_message(messages):
        return turns
    weights: list[set[int | None]] = [set()]
    for message in messages:
        if message["role"] == "assistant":
            weights += [{message.get("weight")}, set()]
        else:
            weights[-1].add(message.get("weight"))
    if len(turns) > max(len(weights) // 2, 1) and turns[-2][1] == turns[-1][0]:
        turns = [*turns[:-2], (turns[-2][0], turns[-1][1])]  # Phi's EOS token has a block of its own.
    edges = [0, *(edge for turn in turns for edge in turn), length]
    if len(edges) != len(weights) + 1 or (not assistant_only and any({0, 1} <= each for each in weights)):
        raise RowError(
            "has a message of weight 0 whose tokens cannot be separated from its neighbours'. Remove it."
        )
    return [
        (edges[at], edges[at + 1])
        for at, each in enumerate(weights)
        if 0 not in each and (at % 2 or not assistant_only)
    ]
