"""The members of transformers' `Trainer` that work on PyTorch's objects: losses, optimizers and loaders."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from burnish.trainers.changes import ChangeTracker
from burnish.trainers.collators import FORMATS
from burnish.trainers.compatibility import CheckedAttributes
from burnish.trainers.custom_loss import CustomLoss
from burnish.trainers.datasets import PreparedData
from burnish.trainers.models import ModelSet
from burnish.trainers.optimizer import TorchOptimizer, decayed_names, is_torch, make_optimizer
from burnish.trainers.prepared import DatasetViews, PreparedRows, data_loader
from burnish.trainers.rewards import TrainerRewards


class TorchMembers(CheckedAttributes):
    """A part of `Trainer`. Overriding `compute_loss` or a `create_` method makes training call it."""

    args: Any
    optimizer: Any = None
    lr_scheduler: Any = None
    # As in transformers, these decide whether the losses of a step's batches are summed or averaged.
    loss_is_scaled_for_ga: bool | None = None
    model_accepts_loss_kwargs = True
    given_reward_processing_classes: Any = None
    router_aux_loss_coef: float  # This reads and writes the option.

    _models: ModelSet
    _data: PreparedData
    _changes: ChangeTracker
    _custom_loss: CustomLoss
    _torch_optimizer: TorchOptimizer
    _rewards: TrainerRewards | None
    _given_ref_model: Any = None
    _train_dataset: Any = None
    _eval_dataset: Any = None

    # The loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The trainer's loss on one padded batch, and with `return_outputs` also the model's outputs."""
        if not self._models.is_training:
            self._changes.engine()
        loss, outputs = self._custom_loss.default_loss(
            model, inputs, num_items_in_batch, with_outputs=return_outputs
        )
        return (loss, outputs) if return_outputs else loss

    @property
    def aux_loss_enabled(self) -> bool:
        """Whether the experts' balance loss is a part of the loss."""
        has_routers = hasattr(self._models.policy.source.text_config, "output_router_logits")
        return has_routers and bool(self.router_aux_loss_coef)

    @property
    def current_gradient_accumulation_steps(self) -> int:
        return self._custom_loss.accumulated_batches

    @property
    def _metrics(self) -> dict[str, dict[str, list[float]]]:
        return self._custom_loss.metrics

    @property
    def ref_model(self) -> Any:
        """The reference, which shares the engine's weights. With an adapter, or with none, it is None."""
        if not self._is_constructed:
            return self._given_ref_model
        if hasattr(self._given_ref_model, "config") and not getattr(self.args, "sync_ref_model", False):
            return self._given_ref_model
        return self._models.reference_module()

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        self._given_ref_model = model

    @property
    def reward_func_names(self) -> list[str]:
        """The names under which the rewards are logged."""
        return list(self._rewards.scorer.names) if self._rewards else []

    @property
    def reward_processing_classes(self) -> Any:
        """Unless they were given, these are the reward models' own tokenizers, with None for a function."""
        if self.given_reward_processing_classes or not self._is_constructed or not self._rewards:
            return self.given_reward_processing_classes
        return tuple(self._rewards.scorer.tokenizers)

    @reward_processing_classes.setter
    def reward_processing_classes(self, tokenizers: Any) -> None:
        self.given_reward_processing_classes = tokenizers

    # The optimizer

    def create_optimizer(self, model: Any = None) -> Any:
        """Makes a PyTorch optimizer, unless there is one. Training then uses it in place of the engine's."""
        if not is_torch(self.optimizer):
            self.optimizer = make_optimizer(self, model or self._models.policy.module)  # type: ignore[arg-type]
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if not is_torch(self.lr_scheduler):
            optimizer = optimizer or (self.optimizer if is_torch(self.optimizer) else self.create_optimizer())
            self.lr_scheduler = self._torch_optimizer.make_scheduler(num_training_steps, optimizer)
        return self.lr_scheduler

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        # An override may return what it made without assigning it, or the reverse.
        self.optimizer = self.create_optimizer() or self.optimizer
        self.lr_scheduler = self.create_scheduler(num_training_steps, self.optimizer) or self.lr_scheduler

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        return decayed_names(model)

    # The data

    @property
    def given_train_dataset(self) -> Any:
        return self._views.given(self._train_dataset)

    @property
    def given_eval_dataset(self) -> Any:
        return self._views.given(self._eval_dataset)

    @property
    def train_dataset(self) -> Any:
        self._train_dataset = self._shown(self._train_dataset, None)
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, dataset: Any) -> None:
        self._train_dataset = dataset

    @property
    def eval_dataset(self) -> Any:
        datasets = self._eval_dataset
        if not isinstance(datasets, Mapping):
            self._eval_dataset = self._shown(datasets, "")
            return self._eval_dataset
        shown = {name: self._shown(datasets[name], name) for name in datasets}
        if any(shown[name] is not datasets[name] for name in datasets):
            self._eval_dataset = shown
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, datasets: Any) -> None:
        self._eval_dataset = datasets

    def get_train_dataloader(self) -> Any:
        """A loader of padded batches to look at. Training does not read it."""
        return self._loader(self._tokenized(None), self.given_train_dataset, evaluation=False)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        self._changes.sync()
        tokenized, given = next(iter(self._to_evaluate(eval_dataset).values()))
        return self._loader(tokenized, given, evaluation=True)

    get_test_dataloader = get_eval_dataloader

    def _loader(self, tokenized: Any, given: Any, *, evaluation: bool) -> Any:
        is_prepared = self.args.kind in FORMATS
        rows = PreparedRows(self.args, tokenized, given, evaluation=evaluation) if is_prepared else given
        return data_loader(self, rows, evaluation=evaluation)  # type: ignore[arg-type]

    @cached_property
    def _views(self) -> DatasetViews:
        return DatasetViews()

    def _shown(self, dataset: Any, name: str | None) -> Any:
        """`name` is that of an evaluation dataset, or None for the training dataset."""
        if not self._is_constructed:
            return dataset
        return self._views.shown(
            self.args,
            dataset,
            partial(self._tokenized, name),
            self._data.options["images"],
            evaluation=name is not None,
        )

    def _tokenized(self, name: str | None) -> Any:
        if not self._models.is_training:
            self._changes.sync()
        return self._data.train if name is None else self._data.eval[name]

    def _to_evaluate(self, wanted: Any) -> dict[str, tuple[Any, Any]]:
        """The tokenised and the given rows of each dataset that `evaluate` was asked for."""
        given = wanted = self._views.given(wanted)
        tokenized = self._data.to_evaluate(wanted)
        if wanted is None or isinstance(wanted, str):
            given = self.given_eval_dataset[wanted] if wanted else self.given_eval_dataset
        return {
            name: (rows, given[name] if isinstance(given, Mapping) else given)
            for name, rows in tokenized.items()
        }
