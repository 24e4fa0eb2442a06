"""Under every chat template that TRL ships, a row's text reaches the tokens exactly once."""

import itertools
import json
import random
import re
from collections import Counter
from datetime import datetime

import chats
import pytest
import tiny
from chats import assistant, call, sft_text, system, tool, user, with_template

from burnish import BurnishError, SFTConfig, data
from burnish.data.chat import ChatFormatter
from burnish.data.rows import RowError
from burnish.data.tokens import encode

WORD = re.compile(r"w\d+w")


class Chat:
    """A random chat in which no word comes twice.

    `optional` are the words that a template may leave out of the history: earlier answers' reasoning.
    """

    def __init__(self, seed, *, has_system, has_tools):
        self._draw, self._numbers = random.Random(seed), itertools.count()
        self.messages, self.answers, self.optional = [], set(), set()
        self.thoughts = set()
        self.options = {"tools": [tool(self._words(1), "a")]} if has_tools else {}
        if has_system:
            self.messages.append(system(self._content()))
        turns = self._draw.choice([1, 2, 5])
        for turn in range(turns):
            self.messages.append(user(self._content()))
            if has_tools and (turn == 0 or self._draw.random() < 0.3):
                arguments = {"a": self._answer()}
                given = self._draw.choice([arguments, json.dumps(arguments)])
                self.messages.append(assistant("", tool_calls=[call("f", given)]))
                result = {
                    "role": "tool",
                    "name": "f",
                    "tool_call_id": "abcdefghi",
                    "content": self._content(),
                }
                self.messages.append(result)
            thought = self._answer() if self._draw.random() < 0.6 else ""
            self.thoughts.update(WORD.findall(thought))
            if turn < turns - 1:
                self.optional.update(WORD.findall(thought))
            self.messages.append(
                assistant(f"<think>\n{thought}\n</think>\n\n" * bool(thought) + self._answer())
            )

    def _words(self, most=3):
        words = (f"w{next(self._numbers)}w" for _ in range(self._draw.randint(1, most)))
        return self._draw.choice([" ", "\n", ' "é" ']).join(words)

    def _content(self):
        if self._draw.random() < 0.7:
            return self._words()
        return [{"type": "text", "text": self._words()} for _ in range(2)]

    def _answer(self):
        text = self._words()
        self.answers.update(WORD.findall(text))
        return text


def words_in(value):
    return set(WORD.findall(json.dumps(value)))


def is_unwritable(tokenizer, role):
    """Whether the template itself refuses or drops messages of this role."""
    chat = [user("Q"), assistant("", tool_calls=[call("f", {})]), {"role": "tool", "content": "w0w"}]
    try:
        return "w0w" not in tokenizer.apply_chat_template(
            [system("w0w"), user("Q")] if role == "system" else chat, tokenize=False
        )
    except Exception:
        return True


@pytest.mark.parametrize("name", sorted(path.stem for path in chats.TEMPLATES.glob("*.jinja")))
def test_each_word_reaches_the_tokens_once(name):
    tokenizer = with_template(name)
    formatter = ChatFormatter(tokenizer, lambda doubt: None)
    for has_system, has_tools in [(False, False), (True, False), (len(name) % 2, True)]:
        chat = Chat(f"{name} {has_system} {has_tools}", has_system=has_system, has_tools=has_tools)
        messages = formatter.read({"messages": chat.messages}, "messages")
        try:
            pieces = [
                formatter.format_complete(messages, chat.options),
                formatter.format_complete(messages, chat.options, assistant_only=True, with_mask=True),
                formatter.format_prompt(messages[:-1], chat.options),
            ]
        except RowError:
            roles = ["system"] * (has_system or has_tools) + ["tool"] * has_tools
            assert any(is_unwritable(tokenizer, role) for role in roles)
            continue
        whole, marked, prompt = (chats.decoded(tokenizer, each) for each in encode(pieces, tokenizer))
        for text, given in [(whole[0], messages), (marked[0], messages), (prompt[0], messages[:-1])]:
            counts = Counter(WORD.findall(text))
            assert words_in(given) - chat.optional <= set(counts) - words_in(chat.options) <= words_in(given)
            assert words_in(chat.options) <= set(counts)
            assert {counts[word] for word in words_in(given)} <= {0, 1}
            assert "'text'" not in text
            assert '{\\"a' not in text
        # With thinking off, some templates put the reasoning outside their generation blocks on purpose.
        unmarked = chat.thoughts if "endgeneration" in tokenizer.chat_template else set()
        assert chat.answers & words_in(marked[0]) - unmarked <= words_in(marked[1]) <= chat.answers


@pytest.mark.parametrize("name", ["llama3_1_v2", "phi3", "gptoss", "olmo3_instruct", "cohere2", "gemma3"])
def test_finding_the_turns_of_a_long_chat_leaves_its_text_alone(name):
    tokenizer = with_template(name)
    messages = [each for turn in range(9) for each in (user(f"Q{turn}"), assistant(f"A{turn}"))] + [user("Q")]
    for chat in (messages, messages[:-1]):
        text, trained = sft_text({"messages": chat}, tokenizer, assistant_only_loss=True)
        assert text == tokenizer.apply_chat_template(chat, tokenize=False)
        assert re.findall(r"[QA]\d", trained) == [f"A{turn}" for turn in range(9)]
        assert "user" not in trained.lower()


def test_a_template_that_numbers_its_turns_keeps_its_count(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}Round {{ loop.index }}: {% endif %}"
        "{{ m.content }}<|end|>{% endfor %}"
    )
    chat = [user("Q"), assistant("A")] * 9
    expected = tokenizer.apply_chat_template(chat, tokenize=False), "A<|end|>" * 9
    assert sft_text({"messages": chat}, tokenizer, assistant_only_loss=True) == expected


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "smollm2_training"])
def test_the_messages_rendered_grow_linearly_with_the_turns(name, monkeypatch):
    tokenizer, sizes = with_template(name), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer,
        "apply_chat_template",
        lambda chat, **options: sizes.append(len(chat)) or apply(chat, **options),
    )
    totals = []
    for turns in (40, 80):
        sft_text({"messages": [user("Q"), assistant("A")] * turns}, tokenizer, assistant_only_loss=True)
        totals.append(sum(sizes) - sum(totals))
    assert totals[1] < 2.2 * totals[0]


THOUGHT = "<think>\nTwo and two.\n</think>\n\nFour."


@pytest.mark.parametrize(
    "answer",
    [
        assistant(THOUGHT),
        assistant(THOUGHT.removeprefix("<think>\n")),
        assistant("Four.", reasoning_content="Two and two."),
    ],
)
def test_r1_learns_its_reasoning_after_the_prompt_that_it_is_served(answer):
    tokenizer = with_template("deepseek_r1_distill")
    prompt = tokenizer.apply_chat_template([user("Add.")], add_generation_prompt=True, tokenize=False)
    learned = THOUGHT.removeprefix("<think>\n") + "<\uff5cend\u2581of\u2581sentence\uff5c>"
    assert sft_text({"prompt": [user("Add.")], "completion": [answer]}, tokenizer) == (
        prompt + learned,
        learned,
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
            "leaves out message 1, whose role is 'system'",
        ),
        ("{% if loop.index > 2 %}{{ m.content }}{% endif %}", "leaves out message 1"),
        ("{{ m.content }}{{ m.content if m.role == 'user' }}", "repeats message 2"),
        ("{{ m.content[:20] }}", "cuts the text of message 2"),
        ("{{ m.content }}", "leaves out the reasoning of its last answer"),
    ],
)
@pytest.mark.parametrize("assistant_only", [False, True])
def test_other_dropped_text_is_refused(body, message, assistant_only, tokenizer):
    tokenizer.chat_template = "{% for m in messages %}" + body + "<|end|>{% endfor %}"
    answer = assistant("Four.", **{"thinking": "Hm."} if "reasoning" in message else {})
    row = {"messages": [system("Be brief."), user("What do two and two make together?"), answer]}
    with pytest.raises(BurnishError, match=f"^Row 1 .*{message}"):
        sft_text(row, tokenizer, assistant_only_loss=assistant_only)


def test_a_second_tool_call_that_gpt_oss_drops_is_refused():
    calls = [call("f", {"a": "1"}), call("f", {"a": "2"})]
    with pytest.raises(BurnishError, match="leaves out tool call 2 of message 2"):
        sft_text({"messages": [user("Q"), assistant("", tool_calls=calls)]}, with_template("gptoss"))


def test_a_system_message_that_only_prompts_get_is_trained_with_too(tokenizer):
    """As under Mistral 7B v0.3's template."""
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }}<|end|>{% endfor %}"
    )
    chat = [system("Be brief."), user("Q1"), assistant("A1"), user("Q2")]
    served = tokenizer.apply_chat_template(chat, tokenize=False)
    row = {"prompt": chat, "completion": [assistant("A2")]}
    assert sft_text(row, tokenizer) == (served + "A2<|end|>", "A2<|end|>")


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "09 Mar 2021"), ("gptoss", "2021-03-09")])
def test_a_template_writes_the_date_that_it_is_given(name, date):
    tokenizer, chat = with_template(name), [user("Q"), assistant("A")]
    texts = []
    for now in (datetime(2021, 3, 9), None):
        [([sequence], _)] = chats.everything(
            data.sft_dataset([{"messages": chat}], tokenizer, SFTConfig(), now=now)
        )
        texts.append(chats.decoded(tokenizer, sequence)[0])
    assert date in texts[0]
    assert texts[1] == tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    "name", ["qwen3_training", "llama3_1_training", "gemma4_v5_training", "phi3_training"]
)
def test_generation_blocks_mark_what_transformers_marks(name):
    tokenizer = with_template(name)
    chat = [system("S"), user("Q1"), assistant(" A1\n"), user("Q2"), assistant("A2")]
    theirs = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
    ours = data.sft_dataset([{"messages": chat}], tokenizer, SFTConfig(assistant_only_loss=True))
    assert ours.fetch([0]) == [([(theirs["input_ids"], theirs["assistant_masks"])], 0.0)]


def test_a_tokenizer_that_sanitizes_control_tokens_still_does(tokenizer):
    tokenizer.sanitize_control_tokens = True
    chat = [user(f"Say {tiny.END}"), assistant("No.")]
    [([(ids, _)], _)] = data.sft_dataset([{"messages": chat}], tokenizer, SFTConfig()).fetch([0])
    assert ids == tokenizer.apply_chat_template(chat)["input_ids"]
    assert ids.count(tokenizer.eos_token_id) == 2
