"""GRPO with a tool. Both sides run their own tool loop, on episodes of the same shape.

The model's text is not read: each turn is cut at a fixed length, and parses as a call until a result says
that it was the last.
"""

import asyncio
import itertools
import random
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks import models
from benchmarks.job import Job, Measurement
from benchmarks.texts import RowGenerator
from benchmarks.training import Run

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = {"type": "function", "function": {"name": "search", "arguments": {}}}
GO_ON, LAST = " 1", " 0"  # No sentence has these numbers.
SLOW_SHARE = 10


def _parse_response(tokenizer: Any, ids: list[int], *_: Any, prefix: list[int], **__: Any) -> dict[str, Any]:
    is_last = tokenizer.encode(LAST, add_special_tokens=False)[-1] in prefix[-12:]
    return {"role": "assistant", "content": "", **({} if is_last else {"tool_calls": [CALL]})}


def _environment(job: Job, tokenizer: Any) -> type:
    size, episodes = job.size, itertools.count()
    chat = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    result = {"role": "tool", "content": "One" + GO_ON}
    before = len(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False).rstrip()))
    after = len(tokenizer.apply_chat_template([*chat, result], add_generation_prompt=True)["input_ids"])
    text = RowGenerator(tokenizer).text(size.inserted_tokens - (after - before - 1))
    counts = range(size.turns[0], size.turns[1] + 1)
    plans = [counts[at % len(counts)] - 1 for at in range(len(size.lengths) * size.samples)]
    calls = [(episode, call) for episode, count in enumerate(plans) for call in range(count)]
    slow = set(random.Random(0).sample(calls, round(len(calls) / SLOW_SHARE)))

    class Library:
        def reset(self, **_: Any) -> None:
            self._episode, self._calls = next(episodes) % len(plans), 0

        async def search(self) -> str:
            """Returns the next passage."""
            await asyncio.sleep(size.tool_seconds[(self._episode, self._calls) in slow])
            self._calls += 1
            return text + (LAST if self._calls == plans[self._episode] else GO_ON)

    return Library


def agent(job: Job) -> Measurement:
    tokenizer = models.locate(job)[1]
    tokenizer.chat_template = TEMPLATE
    tokenizer.response_template = {"start_anchor": "assistant", "fields": {"content": {}}}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(type(tokenizer), "parse_response", _parse_response))
        if not job.is_peer:
            from burnish.agents.single_turn import SingleTurn

            vocabulary = range(models.read_config(job).vocab_size)
            cuts: dict[str, Any] = {
                "stop_candidates": lambda _: vocabulary,
                "ends_turn": lambda _, turn: len(turn) == job.size.new_tokens,
            }
            patches.enter_context(mock.patch.multiple(SingleTurn, **cuts))
        return _train(job, tokenizer)


def _train(job: Job, tokenizer: Any) -> Measurement:
    size, draws = job.size, random.Random(0)
    lengths: list[int] = []

    def random_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [draws.random() for _ in completion_ids]

    longest = size.turns[1] * (size.new_tokens + size.inserted_tokens) - size.inserted_tokens
    options: dict[str, Any] = {
        "shuffle_dataset": False,
        "num_generations": size.samples,
        "max_completion_length": longest,
    }
    if job.is_peer:
        no_token = [models.read_config(job).vocab_size]
        options["generation_kwargs"] = {"eos_token_id": no_token, "max_new_tokens": size.new_tokens}
    arguments = {"reward_funcs": random_reward, "environment_factory": _environment(job, tokenizer)}
    run = Run(
        job,
        "GRPO",
        RowGenerator.prompts,
        len(size.lengths) * size.samples,
        options,
        processing_class=tokenizer,
        **arguments,
    )
    run.set_stop_ids([])
    measured = run.measure(passes=3)
    tokens = sum(lengths) // job.all_steps
    turns = (tokens + len(size.lengths) * size.samples * size.inserted_tokens) / (
        size.new_tokens + size.inserted_tokens
    )
    sampled = turns * size.new_tokens
    return replace(
        measured,
        tokens=sum(size.lengths) * size.samples + tokens,  # num_tokens leaves out the inserted ones.
        flops=models.needed_flops(job, 3, (sum(size.lengths) + tokens - sampled, sampled)),
        note=f"{tokens:,} tokens in the completions",
    )
