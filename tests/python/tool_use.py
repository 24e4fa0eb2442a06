"""A tiny model that calls tools. Each call is one token, and the head favours those and the stop token."""

import asyncio
import functools
import json

import runs
import tiny
import torch
import traces

TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>tool\n{{ tool.function.name }}<|end|>\n{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": tiny.END},
    },
}


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


CALLS = [call("add", a=2, b=3), call("add", a=40, b=2), call("add", c=1), call("missing")]
MALFORMED = '<call>{"name": </call>'
PROMPTS = [{"prompt": [{"role": "user", "content": sentence}]} for sentence in tiny.SENTENCES]
OPTIONS = {"max_completion_length": 150, "max_steps": 2}


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def slow_add(delay):
    """The same tool, async, which first waits for `delay()` seconds."""

    @functools.wraps(add)
    async def waiting(**arguments):
        await asyncio.sleep(delay())
        return add(**arguments)

    return waiting


class Counter:
    def reset(self, **row):
        self.total = len(row["prompt"][0]["content"])
        return f" Start at {self.total}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One.
            b: The other.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total % 7 / 7


def tokenizer(calls=CALLS):
    made = tiny.tokenizer()
    made.chat_template = TEMPLATE
    made.add_tokens(calls)
    return made


def model(family="llama", seed=5, calls=CALLS, **overrides):
    size = tiny.VOCABULARY + len(calls)
    module = tiny.model(family, seed, vocab_size=size, tie_word_embeddings=False, **overrides)
    with torch.no_grad():
        module.get_input_embeddings().weight[:, 0] += 3
        head = module.get_output_embeddings().weight
        # The favoured rows lean towards the mean final state, so they are likely after any text.
        states = module(torch.arange(size)[None], output_hidden_states=True).hidden_states[-1][0]
        mean = states.mean(0)
        favoured = [2, 10, 11, 12, *range(tiny.VOCABULARY, size)]
        head[favoured] += (9 - head[favoured] @ mean)[:, None] * mean / mean.square().sum()
        head[2] += 0.4 * mean / mean.square().sum()
    return module


def save(folder, *arguments, **keywords):
    model(*arguments, **keywords).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


class Recorder:
    """A reward function that keeps what it gets, by prompt."""

    __name__ = "recorder"

    def __init__(self):
        self.episodes = []

    def __call__(self, prompts, completions, completion_ids, trainer_state, **_):
        steps = [trainer_state.global_step] * len(prompts)
        self.episodes += zip(steps, prompts, completions, completion_ids, strict=True)
        self.episodes.sort(key=lambda episode: (episode[0], episode[1][0]["content"]))
        return traces.varied(completion_ids)


def train(kind, folder, options=None, family="llama", **arguments):
    """Returns the trace, which also has the trainer as `run` and what was rewarded as `episodes`."""
    recorder, trace = Recorder(), traces.Trace()
    given = {"train_dataset": PROMPTS, "reward_funcs": recorder, "processing_class": tokenizer()} | arguments
    if "environment_factory" not in given and "rollout_func" not in given:
        given.setdefault("tools", [add])
    module = given.pop("model", None) or model(family)
    trace.run = runs.trainer(kind, module, folder, traces.settings(kind, OPTIONS | (options or {})), **given)
    trace.follow(trace.run, trace.run.engine_model.parameters, trace.run.engine_model.gradients)
    trace.episodes = recorder.episodes
    return trace


def assert_same(found, expected, unlike=()):
    assert found.episodes == expected.episodes
    assert max(expected.logged("tools/turns")) > 1.2
    traces.assert_same(found, expected, {"preemptions", *unlike})
