"""A PyTorch optimizer or scheduler trains as it does in TRL, and is kept in checkpoints."""

import json
from pathlib import Path

import peer
import pytest
import runs
import tiny
import torch
import traces
import trl
from transformers import TrainerCallback

import burnish
from burnish import BurnishError

MOMENTUM = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9})}
CLIPPED = {"max_grad_norm": 0.5, "weight_decay": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 0.2}


@pytest.mark.parametrize(("kind", "adapter"), [("SFT", None), ("DPO", "new"), ("GRPO", None)])
def test_an_optimizer_class_equals_trls(kind, adapter, tmp_path, monkeypatch):
    # Only some of TRL's constructors pass it on, but all of its trainers read the attribute.
    class Theirs(getattr(trl, f"{kind}Trainer")):
        def __init__(self, optimizer_cls_and_kwargs, **arguments):
            super().__init__(**arguments)
            self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs

    monkeypatch.setattr(trl, f"{kind}Trainer", Theirs)
    peer.compare(kind, tmp_path, CLIPPED, adapter=adapter, **MOMENTUM)


@pytest.mark.parametrize("optim", ["sgd", "adafactor"])
def test_optim_names_equal_trls(optim, tmp_path):
    peer.compare("SFT", tmp_path, CLIPPED | {"optim": optim})


def test_pytorchs_adamw_equals_the_engines(tmp_path):
    ours, theirs = (
        runs.trainer(
            "SFT", tiny.model(), tmp_path, traces.OPTIONS | CLIPPED, processing_class=tiny.tokenizer()
        )
        for _ in range(2)
    )
    assert type(theirs.create_optimizer()) is torch.optim.AdamW
    for run in (ours, theirs):
        run.train()
    torch.testing.assert_close(runs.weights(ours), runs.weights(theirs), rtol=1e-4, atol=1e-6)
    assert ours.optimizer.param_groups[0]["lr"] == ours.state.log_history[-2]["learning_rate"] > 0


def with_objects(folder, **arguments):
    model = tiny.model()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    arguments |= {"processing_class": tiny.tokenizer(), "optimizers": (optimizer, scheduler)}
    return runs.trainer("SFT", model, folder, options, **arguments)


def test_callbacks_get_the_objects_and_a_resumed_run_equals_an_unbroken_one(tmp_path):
    class Watches(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, optimizer, lr_scheduler, **__):
            assert (optimizer, lr_scheduler) == (whole.optimizer, whole.lr_scheduler)
            assert all(each.grad.any() for each in optimizer.param_groups[0]["params"])
            model.model.norm.weight.grad = None

    whole = with_objects(tmp_path / "whole", callbacks=[Watches])
    before = runs.weights(whole)
    whole.train()
    assert before.keys() - runs.changed(before, runs.weights(whole)) == {"model.norm.weight"}
    assert [entry["learning_rate"] for entry in whole.state.log_history[:4]] == [1e-3, 1e-3, 5e-4, 5e-4]
    unbroken, resumed = runs.weights(whole), with_objects(tmp_path / "resumed", callbacks=[Watches])
    whole = resumed
    resumed.train(tmp_path / "whole/checkpoint-1")
    assert not runs.changed(unbroken, runs.weights(resumed))


def test_a_checkpoint_needs_the_optimizer_that_wrote_it(model_folder, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    runs.trained("SFT", model_folder(), tmp_path / "sgd", options, **MOMENTUM)
    for changes, message in [({}, "optim=custom"), ({"optim": "adagrad"}, "optimizer was 'SGD'")]:
        with pytest.raises(BurnishError, match=message):
            runs.trainer("SFT", model_folder(), tmp_path / "other", changes).train(
                tmp_path / "sgd/checkpoint-1"
            )


def test_a_stored_optimizer_of_version_1_resumes(tmp_path):
    """The fixture stays as it was written: it stands for the checkpoints that users have on their disks."""
    fixture = Path(__file__).parent / "fixtures/optimizer-1"
    checkpoint = fixture / "checkpoint-1"
    runs.trainer("SFT", checkpoint, tmp_path, {"max_steps": 4}, **MOMENTUM).train(checkpoint)
    losses = [entry["loss"] for entry in runs.results(tmp_path)[:-1]]
    assert losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), rel=1e-5)


def test_overridden_create_methods_are_called(model_folder, tmp_path):
    class Mine(burnish.SFTTrainer):
        def create_optimizer(self):
            self.optimizer = self.optimizer or torch.optim.SGD([self.model.model.norm.weight], lr=0.1)

        def create_scheduler(self, num_training_steps, optimizer=None):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0)

    options = {"max_steps": 3, "logging_steps": 1, "eval_strategy": "steps", "use_cpu": True, "bf16": False}
    run = Mine(model_folder(), burnish.SFTConfig(tmp_path, **options), None, runs.TEXTS, runs.TEXTS)
    before = runs.weights(run)
    run.train()
    assert runs.changed(before, runs.weights(run)) == {"model.norm.weight"}
    rates = [entry["learning_rate"] for entry in run.state.log_history if "learning_rate" in entry]
    assert rates == pytest.approx([0.1, 0.1, 0.01])


def test_an_optimizer_that_would_not_train_the_model_is_refused(model_folder, tmp_path):
    model = tiny.model()
    given = {"optimizers": (torch.optim.SGD(model.parameters()), None), "processing_class": tiny.tokenizer()}
    with pytest.raises(BurnishError, match=r"parameters are not trainer\.model's"):
        runs.trainer("SFT", model_folder(), tmp_path, **given)
    with pytest.raises(BurnishError, match="None of the optimizer's parameters trains"):
        runs.trainer("SFT", model, tmp_path, peft_config=runs.LORA, **given)
    with pytest.raises(BurnishError, match="Give PPO a value_model"):
        runs.trainer("PPO", model_folder(), tmp_path, **MOMENTUM)
    run = runs.trained("SFT", model_folder(), tmp_path, {"optim": "sgd"})
    run.args.learning_rate = 1.0
    with pytest.raises(BurnishError, match="learning_rate was changed, but the PyTorch optimizer"):
        run.train()
    run.optimizer = run.lr_scheduler = None
    run.train()
    assert run.state.log_history[0]["learning_rate"] == 1


class Extrapolating(torch.optim.Optimizer):
    """It keeps the last gradient without a copy, and assigns `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for each in group["params"]:
                last, self.state[each]["last"] = self.state[each].get("last", 0), each.grad
                each.data = each.data - group["lr"] * (2 * each.grad - last)


def test_an_optimizer_may_keep_gradients_and_assign_data(tmp_path):
    peer.compare("SFT", tmp_path, {"max_steps": 3}, optimizer_cls_and_kwargs=(Extrapolating, {"lr": 0.05}))


def test_a_callback_may_keep_gradients(model_folder, tmp_path):
    run, kept = runs.trainer("SFT", model_folder(), tmp_path, {"max_grad_norm": 0}), []
    run.add_callback(
        runs.at("pre_optimizer_step", 0, lambda: kept.extend(each.grad for each in run.model.parameters()))
    )
    run.train()
    norm = torch.cat([each.flatten() for each in kept]).norm()
    assert float(norm) == pytest.approx(run.state.log_history[0]["grad_norm"], rel=1e-4)
