"""The learning rate of each step is the one that transformers gives."""

import pytest
import tiny
import torch
import traces
import transformers

STEPS = 13
SCHEDULES = [
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("linear", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.3}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {}),
    ("polynomial", {"lr_end": 1e-3, "power": 2.5}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 5}),
    ("cosine_with_min_lr", {"min_lr": 2e-3}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.3, "num_cycles": 0.8}),
    ("cosine_warmup_with_min_lr", {"min_lr": 2e-3}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.3, "warmup_lr_rate": 0.1, "num_cycles": 0.8}),
    ("warmup_stable_decay", {"num_decay_steps": 4}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 4, "num_stable_steps": 2, "min_lr_ratio": 0.2, "num_cycles": 1},
    ),
    ("warmup_stable_decay", {"num_decay_steps": 5, "warmup_type": "cosine", "decay_type": "linear"}),
    ("warmup_stable_decay", {"num_decay_steps": 5, "warmup_type": "1-sqrt", "decay_type": "1-sqrt"}),
]


def train(folder, name, keywords, options, **arguments):
    options = options | {"lr_scheduler_type": name, "lr_scheduler_kwargs": keywords, "max_steps": STEPS}
    options |= {"per_device_train_batch_size": 1}
    return traces.ours("SFT", tiny.model(num_hidden_layers=1), folder, options, **arguments)


def their_rates(name, keywords, warmup, step_arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], traces.OPTIONS["learning_rate"])
    schedule = transformers.get_scheduler(name, optimizer, warmup, STEPS, dict(keywords))
    for arguments in step_arguments:
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step(*arguments)


@pytest.mark.parametrize("warmup, warmup_steps", [(0, 0), (0.25, 4)])
@pytest.mark.parametrize("name, keywords", SCHEDULES, ids=str)
def test_schedule(name, keywords, warmup, warmup_steps, tmp_path):
    found = train(tmp_path, name, keywords, {"warmup_steps": warmup}).logged("learning_rate")
    assert found == pytest.approx(list(their_rates(name, keywords, warmup_steps, [()] * STEPS)), rel=1e-9)


@traces.cases(
    "keywords",
    relative={"patience": 1, "factor": 0.5, "threshold": 0.05},
    absolute={"patience": 0, "threshold_mode": "abs", "threshold": 0.3, "cooldown": 2, "min_lr": 3e-4},
    rising={"mode": "max", "patience": 2, "eps": 5e-4},
)
def test_reduce_on_plateau(keywords, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1}
    trace = train(tmp_path, "reduce_lr_on_plateau", keywords, options, eval_dataset=[{"text": "The sky."}])
    losses = [(loss,) for loss in trace.logged("eval_loss")]
    expected = list(their_rates("reduce_lr_on_plateau", keywords, 0, losses))
    assert len(set(expected)) > 2
    assert trace.logged("learning_rate") == pytest.approx(expected, rel=1e-9)
