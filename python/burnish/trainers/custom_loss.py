"""Runs a user's `compute_loss`, `compute_loss_func` or `data_collator` for the engine's step loop.

These need logits, so the transformers module computes, and autograd adds into the engine's gradients.
"""

from __future__ import annotations

import inspect
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from burnish import _engine
from burnish.configs.base import OptionsError
from burnish.data.rows import Row
from burnish.data.storage import RowFetcher
from burnish.data.tokenized import IGNORED_LABEL
from burnish.errors import BurnishError
from burnish.models import EngineModel, modules
from burnish.models.general import overrides
from burnish.models.general.structure import adapter_dropouts
from burnish.ranks.collectives import Ranks
from burnish.trainers.batch_examples import examples_of
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.collators import FORMATS, Batch, unpacked
from burnish.trainers.compatibility import is_overridden
from burnish.trainers.models import ModelSet
from burnish.trainers.prepared import PreparedRows, collate, has_own_collator

_NOT_FOR_THE_MODEL = ("labels", "shift_labels", "completion_mask", "margin", "label")


def reason_for_custom_loss(trainer: TrainerAPI) -> str | None:
    """Names what makes a step run in Python, if anything does."""
    uses = {
        "compute_loss": is_overridden(trainer, "compute_loss"),
        "compute_loss_func": trainer.compute_loss_func is not None,
        "data_collator": has_own_collator(trainer),
        "label_smoothing_factor": trainer.args.label_smoothing_factor,
    }
    return next((name for name, is_used in uses.items() if is_used), None)


def check_custom_loss(trainer: TrainerAPI, *, is_distributed: bool) -> None:
    args, reason = trainer.args, reason_for_custom_loss(trainer)
    if reason is None:
        return
    if args.kind not in FORMATS:
        raise BurnishError(
            f"{reason} does not work in a trainer that generates, since the engine builds its batches. "
            "For a loss of your own in RL, give policy_loss: see docs/customizing.md."
        )
    has_function, is_dft = trainer.compute_loss_func is not None, getattr(args, "loss_type", None) == "dft"
    is_bfd = getattr(args, "packing", False) and args.packing_strategy != "wrapped"
    conflicts = {
        "fsdp or a pipeline, where no rank has the whole model": is_distributed,
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "sync_ref_model": getattr(args, "sync_ref_model", False),
    }
    problems = [
        f"{reason} cannot be used with {what}. Leave one out." for what in conflicts if conflicts[what]
    ]
    if has_function and args.kind != "sft":
        problems.append("compute_loss_func is only for SFTTrainer. Override compute_loss instead.")
    if has_function + is_dft + bool(args.label_smoothing_factor) > 1:
        problems.append("Give only one of compute_loss_func, label_smoothing_factor and loss_type dft.")
    if not 0 <= (args.label_smoothing_factor or 0) <= 1:
        problems.append(
            f"label_smoothing_factor must be between 0 and 1, but is {args.label_smoothing_factor}."
        )
    if args.kind == "kto" and args.loss_type == "kto" and args.world_size > 1:
        problems.append(
            f"{reason} sees one process's rows, but the kto loss estimates KL over those of all processes. "
            "Use one process, or loss_type apo_zero_unpaired."
        )
    if is_bfd and has_own_collator(trainer):
        problems.append("data_collator would join a packed row's sequences. Set packing_strategy to wrapped.")
    if problems:
        raise OptionsError(*problems)


@contextmanager
def running_module(policy: EngineModel, args: Any, *, training: bool) -> Iterator[Any]:
    """Yields the module in the run's precision, with only an adapter's dropout and with float32 logits."""
    module = policy.module
    changes = overrides.mode(module, training=training)
    if training and policy.load_options.lora_dropout:
        dropouts = [vars(each) for each in adapter_dropouts(module)]
        changes = [each for each in changes if not any(each[0] is own for own in dropouts)]
        changes += [(own, "training", True) for own in dropouts]
    changes += [(vars(each), "use_cache", False) for each in overrides.configs_of(module)]
    can_recompute = training and modules.base_of(module).supports_gradient_checkpointing
    is_prompt = any(each.is_prompt_learning for each in getattr(module, "peft_config", {}).values())
    if can_recompute and args.activation_checkpointing is not False and not is_prompt:
        recompute = partial(checkpoint, use_reentrant=False)
        for each in (each for each in module.modules() if hasattr(each, "gradient_checkpointing")):
            changes = [
                one for one in changes if one[0] is not vars(each) or one[1] != "gradient_checkpointing"
            ]
            changes.append((vars(each), "gradient_checkpointing", True))
            changes.append((vars(each), "_gradient_checkpointing_func", recompute))
    with overrides.overriding(changes), module.register_forward_hook(_widen_logits):
        yield module


def autocast(policy: EngineModel) -> Any:
    device = policy.module.device.type
    return nullcontext() if policy.dtype == torch.float32 else torch.autocast(device, policy.dtype)


def _widen_logits(_module: Any, _inputs: Any, output: Any) -> None:
    if isinstance(output, dict) and torch.is_tensor(output.get("logits")):
        output["logits"] = output["logits"].float()


def forward(model: Any, inputs: Mapping[str, Any], **more: Any) -> Any:
    given = {name: value for name, value in inputs.items() if name not in _NOT_FOR_THE_MODEL}
    return model(**given | {"use_cache": False} | more)


class CustomLoss:
    """`metrics` is TRL's `_metrics`, to which `compute_loss` may append."""

    def __init__(self, trainer: TrainerAPI, ranks: Ranks, models: ModelSet) -> None:
        self._trainer, self._ranks, self._models = trainer, ranks, models
        self.metrics: dict[str, dict[str, list[float]]] = {
            mode: defaultdict(list) for mode in ("train", "eval")
        }
        self.accumulated_batches = 1
        self._training_rows: PreparedRows | None = None
        self._evaluation_rows: PreparedRows | None = None
        # Each is a batch, and the engine's loss on it as a leaf. The engine continues that leaf's gradient.
        self._engine_losses: list[tuple[RowFetcher, torch.Tensor]] | None = None
        self._state_at_start: dict[str, object] | None = None
        self._seed = 0

    @contextmanager
    def over(self, engine: _engine.Trainer, dataset: Any, given: Any, *, evaluation: bool) -> Iterator[Any]:
        """Yields the dataset that the engine must get, and makes it call the user's loss if there is one."""
        trainer, name = self._trainer, "_evaluation_rows" if evaluation else "_training_rows"
        check_custom_loss(trainer, is_distributed=self._models.policy.engine.is_distributed)
        is_custom, is_nested = (
            reason_for_custom_loss(trainer) is not None,
            self._models.is_training and evaluation,
        )
        if is_nested and is_custom != (self._training_rows is not None):
            raise BurnishError("The loss cannot change during training: stop the run, and call train again.")
        if not is_custom:
            yield dataset
            return
        rows = PreparedRows(trainer.args, dataset, given, evaluation=evaluation)
        wants_columns = has_own_collator(trainer) and not trainer.args.remove_unused_columns
        if wants_columns and not rows.keeps_columns and not rows.is_packed:
            raise BurnishError(
                "remove_unused_columns is off, but data_collator cannot get the other columns of a stream, "
                "or once shuffle_dataset has moved rows, max_length has dropped some or KTO has split pairs. "
                "Turn it on, or do that to the dataset yourself. SFT also takes tokenised rows as they are, "
                'with dataset_kwargs={"skip_prepare_dataset": True}.'
            )
        setattr(self, name, rows)
        engine.set_custom_loss(self._run)
        try:
            yield rows
        finally:
            setattr(self, name, None)
            if not is_nested:
                engine.set_custom_loss(None)  # The garbage collector cannot see what the engine holds.

    def batch(self, rows: Sequence[Row]) -> Batch:
        """Collates rows for the module, unpacking them if it would let their sequences see each other."""
        is_packed = any(len(row.get("seq_lengths") or ()) > 1 for row in rows)
        if is_packed and not has_own_collator(self._trainer) and not self._separates_sequences:
            rows = [each for row in rows for each in unpacked(row)]
        return collate(self._trainer, rows, self._models.policy.module.device)  # type: ignore[no-any-return]

    @cached_property
    def _separates_sequences(self) -> bool:
        """Attention does so by `position_ids`, but convolutions, delta nets and prompt tuning do not."""
        policy, tokens = self._models.policy, [10, 11, 12, 13]
        rows = [{"input_ids": first + tokens, "seq_lengths": [4, 4]} for first in (tokens, tokens[::-1])]
        batch = collate(self._trainer, rows, policy.module.device)
        with (
            running_module(policy, self._trainer.args, training=False) as module,
            torch.no_grad(),
            autocast(policy),
        ):
            one, other = forward(module, batch).logits[:, -len(tokens) :]
        return torch.allclose(one, other, rtol=0, atol=1e-5 * float(one.abs().max()))

    def default_loss(
        self, model: Any, inputs: Batch, num_items: Any, *, with_outputs: bool
    ) -> tuple[torch.Tensor, Any]:
        """What `Trainer.compute_loss` returns: the trainer's own loss on a padded batch, and the outputs."""
        kind = self._trainer.args.kind
        if kind not in FORMATS:
            raise BurnishError("This trainer has no compute_loss, since the engine builds its batches.")
        metrics = self.metrics["train" if model.training else "eval"]
        if kind == "sft":
            return self._language_loss(model, inputs, num_items, metrics)
        self._require_unchanged(model)
        batch = RowFetcher(examples_of(inputs, self._trainer.args))
        with torch.autocast(model.device.type, enabled=False), torch.no_grad():
            values = self._models.latest_engine.batch_loss(batch, None, self._seed)
        loss = torch.tensor(values.pop("loss"), device=model.device)
        for name, value in values.items():
            metrics[name].append(value)
        if self._engine_losses is None:
            loss.requires_grad_().register_hook(_refuse_backward)
        elif torch.is_grad_enabled():
            self._engine_losses.append((batch, loss.requires_grad_()))
        if kind in ("orpo", "cpo"):  # TRL's give their metrics in place of the outputs.
            return loss.clone(), values
        return loss.clone(), forward(model, FORMATS[kind].for_model(inputs)) if with_outputs else None

    def _require_unchanged(self, model: Any) -> None:
        """The engine computes the loss, and later its gradient, with the batch's first state."""
        changed = ["the model"] * (model is not self._models.policy.module)
        if self._state_at_start:
            changed += [name for name, now in self._state().items() if now != self._state_at_start[name]]
        if changed:
            raise BurnishError(
                f"compute_loss has changed {' and '.join(changed)} around super().compute_loss, which the "
                "engine computes. Make that change in a callback's on_step_begin, or compute the loss from "
                "the model's own outputs."
            )

    def _state(self) -> dict[str, object]:
        module = self._models.policy.module
        hooks = (
            hook
            for each in module.modules()
            for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
        )
        sums = [each.detach().sum() for each in module.parameters() if each.requires_grad]
        return {
            "an option": repr(self._trainer.args.engine_options()),
            # transformers adds hooks of its own when it first records outputs.
            "a hook": [
                hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("transformers.")
            ],
            "a weight": repr(torch.stack(sums).tolist() if sums else None),
        }

    def _language_loss(
        self, model: Any, inputs: Batch, num_items: Any, metrics: dict[str, list[float]]
    ) -> tuple[torch.Tensor, Any]:
        trainer, args = self._trainer, self._trainer.args
        if "labels" not in inputs:
            raise BurnishError(
                f"The batch has no labels, only {', '.join(inputs)}. Have data_collator add them."
            )
        outputs = forward(model, inputs, **{"output_router_logits": True} if trainer.aux_loss_enabled else {})
        labels, targets = inputs["labels"], _targets(inputs)
        trained = targets != IGNORED_LABEL
        logits = outputs.logits[:, -labels.shape[1] :][trained]  # Prompt tuning puts tokens of its own first.
        if len(logits):
            metrics["entropy"].append(torch.special.entr(logits.detach().softmax(-1)).sum(-1).mean().item())
            metrics["mean_token_accuracy"].append(
                (logits.argmax(-1) == targets[trained]).float().mean().item()
            )
        if trainer.compute_loss_func is not None:
            loss = trainer.compute_loss_func(outputs, labels, num_items_in_batch=num_items)
        else:
            smoothing = args.label_smoothing_factor
            losses = torch.nn.functional.cross_entropy(
                logits, targets[trained], reduction="none", label_smoothing=smoothing
            )
            losses = losses * (-losses).detach().exp() if args.loss_type == "dft" else losses
            loss = losses.sum() / max(int(len(losses) if num_items is None else num_items), 1)
        if num_items is not None:
            # The items are counted over all ranks, whose losses are averaged.
            loss = loss * self._ranks.launch.size
        if trainer.aux_loss_enabled:
            metrics["aux_loss"].append(outputs.aux_loss.item())
            if trainer.compute_loss_func is None and not args.label_smoothing_factor:
                batches = 1 if num_items is None else self.accumulated_batches
                loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss / batches
        return loss, outputs

    def _run(self, indices: list[int], is_training: bool, loss_scale: float) -> dict[str, float]:
        """Batches go to the ranks in turn. A rank that has none repeats one, in case the loss gathers."""
        trainer, args, launch = self._trainer, self._trainer.args, self._ranks.launch
        rows = self._training_rows if is_training else self._evaluation_rows
        assert rows
        size = args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size
        parts = [indices[first : first + size] for first in range(0, len(indices), size)]
        own, self.accumulated_batches = parts[launch.rank :: launch.size], -(-len(parts) // launch.size)
        padded = own + parts[:1] * (self.accumulated_batches - len(own))
        batches = [self.batch(rows.latest(part)) for part in padded]
        counts = self._sum_over_ranks([sum(map(count, batches[: len(own)])) for count in (_labels, _tokens)])
        keywords = self._keywords(counts[0] if is_training and "labels" in batches[0] else None)
        weight = 1 / (launch.size if self._is_scaled(keywords) else len(parts))
        total = 0.0
        for index, batch in enumerate(batches):
            self._seed = hash((args.seed, trainer.state.global_step, launch.rank, index)) % 2**63
            share = weight if is_training else len(padded[index]) / len(indices)
            share *= index < len(own)
            total += share * self._run_batch(batch, keywords, share * loss_scale if is_training else None)
        logged = self.metrics["train" if is_training else "eval"]
        means = {name: statistics.fmean(map(float, values)) for name, values in logged.items() if values}
        logged.clear()
        shares = self._ranks.all_gather([total, means], "sharing the loss")
        names = dict.fromkeys(name for _, each in shares for name in each)
        means = {name: statistics.fmean(each[name] for _, each in shares if name in each) for name in names}
        return means | {"loss": sum(loss for loss, _ in shares), "num_tokens": counts[1]}

    def _run_batch(self, batch: Batch, keywords: dict[str, Any], gradient_scale: float | None) -> float:
        models, is_training = self._models, gradient_scale is not None
        engine_losses: list[tuple[RowFetcher, torch.Tensor]] = []
        self._engine_losses = engine_losses if is_training else None
        try:
            with (
                running_module(models.policy, self._trainer.args, training=is_training) as module,
                overrides.seeded(self._seed, module.device),
                models.gradients_on_parameters() if is_training else nullcontext(),
                torch.set_grad_enabled(is_training),
            ):
                self._state_at_start = None if self._trainer.args.kind == "sft" else self._state()
                with autocast(models.policy):
                    loss = self._trainer.compute_loss(module, batch, **keywords)
                if engine_losses:
                    self._require_unchanged(module)
                if not torch.is_tensor(loss) or loss.numel() != 1 or (is_training and not loss.requires_grad):
                    raise BurnishError(
                        "The loss must be a tensor with one element that depends on the model's trained "
                        f"parameters, but is {loss!r:.80}."
                    )
                if gradient_scale is not None:
                    (loss * gradient_scale).backward()
        finally:
            self._engine_losses = self._state_at_start = None
        for examples, leaf in engine_losses:
            if leaf.grad is not None:
                models.latest_engine.batch_loss(examples, leaf.grad.item(), self._seed)
        return float(loss.item())

    def _keywords(self, labels: int | None) -> dict[str, Any]:
        """Older overrides take no `num_items_in_batch`."""
        trainer = self._trainer
        parameters = inspect.signature(trainer.compute_loss).parameters.values()
        if not any(each.name == "num_items_in_batch" or each.kind is each.VAR_KEYWORD for each in parameters):
            return {}
        is_counted = labels is not None and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
        device = self._models.policy.module.device
        return {"num_items_in_batch": torch.tensor(labels, device=device) if is_counted else None}

    def _is_scaled(self, keywords: Mapping[str, Any]) -> bool:
        """Whether the losses of a step's batches are summed, as transformers decides it."""
        trainer = self._trainer
        if trainer.loss_is_scaled_for_ga is not None:
            return trainer.loss_is_scaled_for_ga
        return trainer.args.kind == "sft" and keywords.get("num_items_in_batch") is not None

    def _sum_over_ranks(self, counts: list[int]) -> list[int]:
        return [sum(each) for each in zip(*self._ranks.all_gather(counts, "counting tokens"), strict=True)]


def _refuse_backward(_gradient: torch.Tensor) -> None:
    raise BurnishError(
        "The engine adds the gradient of this trainer's own loss, and only in a step of train. Override "
        "compute_loss and call train, or compute the loss from the model's own outputs."
    )


def _targets(batch: Batch) -> torch.Tensor:
    """The token that each position should predict."""
    if "shift_labels" in batch:
        return batch["shift_labels"]  # type: ignore[no-any-return]
    return torch.nn.functional.pad(batch["labels"][..., 1:], (0, 1), value=IGNORED_LABEL)


def _labels(batch: Batch) -> int:
    return int((_targets(batch) != IGNORED_LABEL).sum()) if torch.is_tensor(batch.get("labels")) else 0


def _tokens(batch: Batch) -> int:
    return sum(_tokens_of_side(batch, side) for side in ("", "chosen_", "rejected_"))


def _tokens_of_side(batch: Batch, side: str) -> int:
    mask, ids = batch.get(f"{side}attention_mask"), batch.get(f"{side}input_ids")
    if isinstance(mask, torch.Tensor) and mask.dim() == 2:
        return int(mask.count_nonzero())
    return ids.numel() if isinstance(ids, torch.Tensor) else 0
