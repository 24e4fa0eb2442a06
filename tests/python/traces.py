"""Records what a run computes at each update, and holds two such records against each other."""

import itertools
import re
from dataclasses import dataclass, field

import devices
import pytest
import runs
import tiny
import torch
from transformers import TrainerCallback

# Under Adam's usual epsilon, a gradient that is only rounding noise moves its weight as far as any other.
OPTIONS = {
    "adam_epsilon": 1e-2,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}
ROLLOUT = {"num_generations": 4, "max_completion_length": 8, "per_device_train_batch_size": 8}
# So many tokens end a completion that lengths vary, and some still reach the limit.
STOPS = [2, *range(10, 60)]
TOLERANCE = 1e-4
_COSTS = re.compile(r"^(eval_)?(time|memory)/|time$|per_second|gemm_share|total_flos")


@dataclass
class Trace(TrainerCallback):
    """`gradients` has an item an update, `rollouts` the prompts and completions of each batch that was
    rewarded, and `changes` how far each weight had moved from `start` at the end."""

    gradients: list = field(default_factory=list)
    rollouts: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    start: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)

    def follow(self, trainer, read_weights, read_gradients):
        self.read_gradients = read_gradients
        trainer.add_callback(self)
        self.start = copied(read_weights())
        trainer.train()
        self.changes = moved(self.start, read_weights())
        self.logs = trainer.state.log_history
        return self

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(copied(self.read_gradients()))

    def recording(self, reward):
        def first(prompts, completion_ids, **_):
            self.rollouts.append((prompts, completion_ids))
            return reward(completion_ids=completion_ids)

        return first

    def logged(self, name):
        return [entry[name] for entry in self.logs if name in entry]


def copied(tensors):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def moved(start, end):
    return {name: end[name].detach().cpu() - start[name] for name in start}


def varied(completion_ids, **_):
    return [sum(ids) % 11 / 10 for ids in completion_ids]


def policy(family="llama", seed=0, **overrides):
    module = tiny.model(family, seed, **overrides)
    module.generation_config.eos_token_id = STOPS
    return module


def settings(kind, options):
    return (
        OPTIONS
        | {"use_cpu": devices.use_cpu()}
        | (ROLLOUT if runs.rows(kind) is runs.PROMPTS else {})
        | options
    )


def ours(kind, model, folder, options, rewards=(varied,), **arguments):
    """Trains with Burnish. The trace also has the trainer, as `run`."""
    trace = Trace()
    if runs.rows(kind) is runs.PROMPTS:
        arguments["reward_funcs"] = [trace.recording(rewards[0]), *rewards[1:]]
    arguments["processing_class"] = tiny.tokenizer()
    trace.run = runs.trainer(kind, model, folder, settings(kind, options), **arguments)
    return trace.follow(trace.run, trace.run.engine_model.parameters, trace.run.engine_model.gradients)


def shuffles(seed=42):
    """Gives the function that draws, call by call, the orders in which Burnish takes a rollout's episodes."""

    def derive(key, index):
        bits = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits

    keys = (derive(derive(derive(0, seed), 3), call) for call in itertools.count())
    return lambda size: torch.randperm(size, generator=torch.Generator().manual_seed(next(keys)))


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def assert_same_tensors(found, expected, what):
    """Each is judged by its own size, unless that is under a hundredth of the size of them all."""
    assert found.keys() == expected.keys(), what
    floor = flat(expected).norm() / 100
    for name, tensor in expected.items():
        error, size = (found[name] - tensor).norm(), max(tensor.norm(), floor)
        assert error <= TOLERANCE * size, f"{what} of {name} is off by {error / size:.1e}"


def assert_same_logs(found, expected, unlike=()):
    """Every expected metric is there and agrees, apart from costs and those named in `unlike`."""
    for entry, wanted in zip(found, expected, strict=True):
        wrong = {
            name: (entry.get(name), value)
            for name, value in wanted.items()
            if not _COSTS.search(name)
            and {name, name.removeprefix("eval_")}.isdisjoint(unlike)
            and entry.get(name) != pytest.approx(value, rel=TOLERANCE, abs=1e-5)
        }
        assert not wrong, f"step {entry['step']} logged {wrong}"


def assert_same(found, expected, unlike=()):
    assert any(flat(gradients).any() for gradients in expected.gradients)
    for update, pair in enumerate(zip(found.gradients, expected.gradients, strict=True)):
        assert_same_tensors(*pair, f"gradient {update}")
    assert_same_tensors({name: found.changes[name] for name in expected.changes}, expected.changes, "change")
    assert not any(found.changes[name].any() for name in found.changes.keys() - expected.changes.keys())
    assert_same_logs(found.logs, expected.logs, unlike)


def cases(argument, **named):
    """Runs a test once for each value, under its name."""
    return pytest.mark.parametrize(argument, named.values(), ids=list(named))
