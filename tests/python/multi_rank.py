"""Trains the same case on many ranks and in a single process, and compares the results."""

import dataclasses
import functools
import logging
import tempfile
from dataclasses import dataclass, field

import peft
import runs
import tiny
import traces

from burnish.configs.parallel import ParallelOptions
from burnish.mesh import Layout
from burnish.ranks import current_launch

# A batch divides among 1 to 4 replicas. The epoch's last batch has two rows, so some ranks get none.
BATCH = 12
ROWS = 2 * BATCH + 2
WORDS = " ".join(tiny.SENTENCES).split()
LAYERS = 9
# These sizes make tensors that do not divide evenly into shards.
SHAPE = {"num_hidden_layers": LAYERS, "intermediate_size": 41, "vocab_size": tiny.VOCABULARY + 1}
OPTIONS = {
    "GRPO": {"num_iterations": 2, "beta": 0.1, "max_steps": 4, "num_generations": 3},
    "RLOO": {"num_generations": 3},
    "Distillation": {"num_generations": 3},
    "PPO": {"num_ppo_epochs": 2, "max_steps": 2, "learning_rate": 3e-3, "num_generations": 1},
    "PRIME": {"oversample_factor": 1, "prm_learning_rate": 1e-2, "num_generations": 3},
}


def text(row, most=14):
    return " ".join(WORDS[row : row + 1 + row * 5 % most])


def rows(kind):
    if kind == "SFT":
        return [{"text": text(row)} for row in range(ROWS)]
    if kind in ("DPO", "Reward", "KTO", "ORPO", "CPO"):
        pairs = [(text(row, 6), text(row + 3, 7), text(row + 8, 4)) for row in range(ROWS)]
        return [{"prompt": one, "chosen": f" {two}", "rejected": f" {three}!"} for one, two, three in pairs]
    return [{"prompt": text(row, 6)} for row in range(ROWS)]


def save_model(folder, family, *, scores=False):
    shape = {"n_layer": LAYERS, "n_inner": 41} if family == "gpt2" else SHAPE
    shape = shape | tiny.layer_lists(family, LAYERS)
    return tiny.save((tiny.classifier if scores else traces.policy)(family, **shape), folder)


@dataclass(frozen=True)
class Case:
    """Everything that affects the result. `model` is a folder, and `others` has (argument, folder) pairs."""

    kind: str
    model: str
    lora: bool | str = False  # Or "dora".
    accumulation: int = 1
    options: tuple = ()
    others: tuple = ()


@dataclass
class Outcome:
    logs: list
    changes: dict
    completions: list
    notices: list = field(default_factory=list)

    def last(self, name):
        return [entry[name] for entry in self.logs if name in entry][-1]


def trainer(case, folder, layout, **arguments):
    """`layout` has the options that must not change the result."""
    parallel = ParallelOptions(**{name: layout[name] for name in layout if hasattr(ParallelOptions, name)})
    replicas = Layout.of(parallel, current_launch()).replicas
    options = {"weight_decay": 0.1, "max_grad_norm": 1.0, "gradient_accumulation_steps": case.accumulation}
    options |= {"per_device_train_batch_size": BATCH // replicas, "ddp_timeout": 30}
    options |= {"per_device_eval_batch_size": BATCH // replicas} | OPTIONS.get(case.kind, {})
    given = {"train_dataset": rows(case.kind) * case.accumulation, **dict(case.others)}
    if runs.rows(case.kind) is runs.PROMPTS:
        options |= {"log_completions": True, "num_completions_to_print": 0}
        if case.kind != "Distillation":
            given["reward_funcs"] = [traces.varied, *filter(None, [given.pop("reward_model", None)])]
    if case.lora:
        given["peft_config"] = peft.LoraConfig(
            r=3, lora_dropout=0.1, target_modules="all-linear", use_dora=case.lora == "dora"
        )
    options = traces.settings(case.kind, options | dict(case.options) | layout)
    return runs.trainer(case.kind, case.model, folder, options, **given | arguments)


def weights(run):
    model = run.engine_model
    return {name: model.gather(name).to("cpu", copy=True) for name in model.shapes()}


def train(case, folder, layout, resume=None):
    notices = []
    listener = logging.Handler()
    listener.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("burnish").addHandler(listener)
    run = trainer(case, folder, layout)
    start = weights(run)
    run.train(resume)
    logging.getLogger("burnish").removeHandler(listener)
    has_written = run.args.should_save and runs.rows(case.kind) is runs.PROMPTS
    completions = runs.read_lines(run._output.path / "completions.jsonl") if has_written else []
    texts = [(row["step"], row["prompt"], row["completion"]) for row in completions]
    return Outcome(run.state.log_history, traces.moved(start, weights(run)), texts, notices)


@functools.cache
def alone(case):
    with tempfile.TemporaryDirectory() as folder:
        return train(case, folder, {})


def assert_same(found, expected):
    assert traces.flat(expected.changes).any()
    assert found.completions == expected.completions
    traces.assert_same_logs(found.logs, expected.logs, unlike=("state_bytes",))
    traces.assert_same_tensors(found.changes, expected.changes, "change")


def check(launch, case, folder, layout):
    """Trains on the launch's ranks, compares each outcome with a single process's, and returns rank 0's."""
    first, *others = launch.run(train, case, str(folder), layout)
    assert bool(first.completions) == (runs.rows(case.kind) is runs.PROMPTS)
    for outcome in (first, *others):
        assert_same(dataclasses.replace(outcome, completions=first.completions), alone(case))
    return first
