"""Runs a PyTorch optimizer and scheduler in place of the engine's, and keeps them in checkpoints."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from burnish.configs.training import TORCH_OPTIMIZERS
from burnish.errors import BurnishError
from burnish.models.general import structure
from burnish.trainers.callbacks import OptimizerView, TrainerAPI
from burnish.trainers.compatibility import is_overridden
from burnish.trainers.models import ModelSet

FILE = "optimizer.pt"
_VERSION = 1
_METHODS = (
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    "get_decay_parameter_names",
)
# A PyTorch optimizer and its scheduler read these only when they are made.
_OPTIONS = (
    *("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
)


def is_torch(optimizer_or_scheduler: Any) -> bool:
    return optimizer_or_scheduler is not None and not isinstance(optimizer_or_scheduler, OptimizerView)


def decayed_names(model: Any) -> list[str]:
    decayed = structure.decayed(model)
    return [name for name, parameter in model.named_parameters() if id(parameter) in decayed]


def make_optimizer(trainer: TrainerAPI, model: Any) -> Any:
    """As in transformers, `weight_decay` applies to the parameters of `get_decay_parameter_names`."""
    kind, keywords = trainer.optimizer_cls_and_kwargs or _optimizer_of(trainer.args)
    decayed, keywords = set(trainer.get_decay_parameter_names(model)), dict(keywords)
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [one for name, one in trained if (name in decayed) == decays], "weight_decay": rate}
        for decays, rate in ((True, trainer.args.weight_decay), (False, 0.0))
    ]
    return kind(keywords.pop("params", groups), **keywords)


def _optimizer_of(args: Any) -> tuple[Any, dict[str, Any]]:
    rate = {"lr": args.learning_rate}
    if args.optim == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor, rate | {"scale_parameter": False, "relative_step": False}
    if args.optim in TORCH_OPTIMIZERS:
        return getattr(torch.optim, TORCH_OPTIMIZERS[args.optim]), rate
    if args.optimizer_name != "adamw_torch_fused":
        raise BurnishError(
            f"Only the engine has optim {args.optim}, so it cannot be made as a PyTorch optimizer or follow "
            "your scheduler. Give its class in optimizer_cls_and_kwargs, or set optim to adamw_torch."
        )
    return torch.optim.AdamW, rate | {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


class TorchOptimizer:
    """Follows `trainer.optimizer` and `trainer.lr_scheduler`. It is idle while the engine's own are used."""

    def __init__(self, trainer: TrainerAPI, models: ModelSet) -> None:
        self._trainer, self._models = trainer, models
        self._view = OptimizerView()
        self._own_scheduler: Any = None  # This one follows the options, so each run makes it again.
        self._running: tuple[Any, Any] | None = None
        self._learning_rate: float | None = None

    @property
    def is_wanted(self) -> bool:
        trainer = self._trainer
        is_given = is_torch(trainer.optimizer) or is_torch(trainer.lr_scheduler)
        is_named = trainer.optimizer_cls_and_kwargs is not None or trainer.args.optim in TORCH_OPTIMIZERS
        return is_given or is_named or any(is_overridden(trainer, name) for name in _METHODS)

    def check(self) -> None:
        trainer, policy = self._trainer, self._models.policy
        if not self.is_wanted:
            return
        if policy.engine.is_distributed:
            raise BurnishError(
                "A PyTorch optimizer or scheduler cannot be used with fsdp or a pipeline, where no rank has "
                "whole parameters. Set optim to adamw_torch, adamw_8bit or muon, and give no optimizers."
            )
        if policy.head == "language_and_value":
            raise BurnishError("A PyTorch optimizer cannot train PPO's value head. Give PPO a value_model.")
        if is_torch(trainer.optimizer):
            self._check_parameters()

    def check_changes(self, options: Collection[str]) -> None:
        if is_torch(self._trainer.optimizer) and (changed := [name for name in _OPTIONS if name in options]):
            raise BurnishError(
                f"{', '.join(changed)} was changed, but the PyTorch optimizer has already been made. Change "
                "its param_groups or, between runs, first set trainer.optimizer and lr_scheduler to None."
            )

    def make_scheduler(self, steps: int, optimizer: Any) -> Any:
        from transformers.optimization import get_scheduler

        args = self._trainer.args
        warmup = args.engine_options()["warmup_steps"]
        self._own_scheduler = get_scheduler(
            args.lr_scheduler_type,
            optimizer,
            int(warmup) if warmup >= 1 else math.ceil(steps * warmup),
            steps,
            args.lr_scheduler_kwargs,
        )
        return self._own_scheduler

    @contextmanager
    def training(self) -> Iterator[None]:
        """Makes the engine call the optimizer, if there will be one."""
        self.check()
        self._models.set_custom_update(self._update if self.is_wanted else None)
        try:
            yield
        finally:
            self._running = self._learning_rate = None
            self._models.set_custom_update(None)

    def begin_run(self, steps: int, checkpoint: Path | None) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if self.is_wanted:
            if not is_torch(trainer.optimizer):
                trainer.optimizer = None
            if not is_torch(trainer.lr_scheduler) or trainer.lr_scheduler is self._own_scheduler:
                trainer.lr_scheduler = None
            trainer.create_optimizer_and_scheduler(steps)
            self._check_parameters()
            if checkpoint:
                self._load(checkpoint / FILE)
        else:
            trainer.optimizer = trainer.lr_scheduler = self._view
        self._running = handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler

    def follow(self, event: str, engine_rate: float, metrics: dict[str, float]) -> None:
        """Handles an event of the engine's loop before the callbacks do."""
        trainer, self._view.learning_rate = self._trainer, engine_rate
        if self._running is None:
            return
        optimizer, scheduler = self._running
        if event == "pre_optimizer_step" and self._running != (trainer.optimizer, trainer.lr_scheduler):
            raise BurnishError("The optimizer and the scheduler cannot be replaced during training.")
        if not is_torch(optimizer):
            return
        if event == "step_begin":
            self.set_mode("train")
        if event == "step_end":
            self._learning_rate = float(optimizer.param_groups[0].get("lr") or 0)
            if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler.step()
        if "learning_rate" in metrics and self._learning_rate is not None:
            metrics["learning_rate"] = self._learning_rate

    def observe(self, metric: float | None) -> None:
        scheduler = self._trainer.lr_scheduler
        is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if is_plateau and metric is not None and self._trainer.state.global_step > 0:
            scheduler.step(metric)

    def set_mode(self, mode: str) -> None:
        """A schedule-free optimizer keeps other weights for training than for evaluation."""
        if is_torch(optimizer := self._trainer.optimizer) and callable(
            switch := getattr(optimizer, mode, None)
        ):
            switch()
            self._models.policy.engine.refresh()

    def save(self, folder: Path) -> None:
        trainer = self._trainer
        if is_torch(trainer.optimizer):
            states = {name: getattr(trainer, name).state_dict() for name in ("optimizer", "lr_scheduler")}
            torch.save({"version": _VERSION, "made_from": self._describe()} | states, folder / FILE)

    def _describe(self) -> dict[str, Any]:
        trainer, values = self._trainer, self._trainer.args.to_dict()
        kinds = {name: type(getattr(trainer, name)).__name__ for name in ("optimizer", "lr_scheduler")}
        return kinds | {name: values[name] for name in _OPTIONS}

    def _load(self, file: Path) -> None:
        trainer = self._trainer
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            if stored["version"] > _VERSION:
                raise ValueError("a later release of Burnish wrote it")
            for name, value in self._describe().items():
                if stored["made_from"][name] != value:
                    raise ValueError(f"{name} was {stored['made_from'][name]!r}, and is now {value!r}")
            trainer.optimizer.load_state_dict(stored["optimizer"])
            trainer.lr_scheduler.load_state_dict(stored["lr_scheduler"])
        except (OSError, ValueError, KeyError, pickle.UnpicklingError) as error:
            raise BurnishError(f"The optimizer's state in {file} cannot be resumed: {error}") from error

    def _check_parameters(self) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        if not hasattr(optimizer, "param_groups"):
            raise BurnishError(f"trainer.optimizer must be a PyTorch optimizer, not {optimizer!r:.60}.")
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        own = set(map(id, self._models.policy.module.parameters()))
        if foreign := sum(id(parameter) not in own for parameter in held):
            raise BurnishError(
                f"{foreign} of the optimizer's {len(held)} parameters are not trainer.model's. Make it "
                "from the model object that the trainer gets, or give its class in optimizer_cls_and_kwargs."
            )
        if not any(parameter.requires_grad for parameter in held):
            raise BurnishError(
                "None of the optimizer's parameters trains, as happens when peft_config adds an adapter "
                "after it was made. Call get_peft_model first, or give its class in optimizer_cls_and_kwargs."
            )
        if (
            is_torch(scheduler := trainer.lr_scheduler)
            and getattr(scheduler, "optimizer", optimizer) is not optimizer
        ):
            raise BurnishError("The scheduler belongs to another optimizer. Give both in optimizers.")

    def _update(self) -> None:
        optimizer = self._trainer.optimizer
        may_keep = not type(optimizer).__module__.startswith(("torch.optim.", "transformers."))
        views = [(each, each.data) for group in optimizer.param_groups for each in group["params"]]
        with self._models.gradients_on_parameters(without_skipped=True, copies=may_keep):
            optimizer.step()
        for parameter, view in views:
            if (
                parameter.requires_grad and parameter.data_ptr() != view.data_ptr()
            ):  # It has assigned `.data`.
                parameter.data = view.copy_(parameter.data)
