"""Collects a model's logits over a dataset, for `predict` and `compute_metrics`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import PredictionOutput, denumpify_detensorize

from burnish.data.rows import Row
from burnish.errors import BurnishError
from burnish.models import EngineModel
from burnish.trainers.callbacks import TrainerAPI, call_event
from burnish.trainers.collators import FORMATS, Batch
from burnish.trainers.compatibility import is_overridden
from burnish.trainers.custom_loss import autocast, forward, running_module
from burnish.trainers.prepared import PreparedRows


def check_predicts(what: str, args: Any, *, is_distributed: bool) -> None:
    if args.kind not in FORMATS:
        raise BurnishError(
            f"{what} needs the logits of a dataset's own answers, which this trainer does not give. Score "
            "trainer.generate's text in a callback, or call log_metric in a reward function."
        )
    if is_distributed:
        raise BurnishError(
            f"{what} cannot be used with fsdp or a pipeline, where no rank has the whole model. Drop one."
        )


def predict(
    trainer: TrainerAPI, policy: EngineModel, rows: PreparedRows, collate: Callable[[Sequence[Row]], Batch]
) -> PredictionOutput:
    """Returns the logits, the labels and what `compute_metrics` makes of them. Each rank computes all."""
    args, score = trainer.args, trainer.compute_metrics
    names = ["predictions", "label_ids"]
    names += [
        name for name, word in (("inputs", "inputs"), ("losses", "loss")) if word in args.include_for_metrics
    ]
    collected = {name: EvalLoopContainer(args.eval_do_concat_batches, padding_index=-100) for name in names}
    metrics: Any = {}
    batches = rows.batches(args.per_device_eval_batch_size)
    part = next(batches, None)
    while part:
        values = _predict_batch(trainer, policy, collate(part), len(part))
        part = next(batches, None)
        if score and args.batch_eval_metrics:
            metrics = score(EvalPrediction(**{name: values[name] for name in names}), compute_result=not part)
        else:
            for name in (name for name in names if values[name] is not None):
                collected[name].add(values[name])
                collected[name].to_cpu_and_numpy()
        call_event(trainer, "prediction_step")
    arrays = {name: container.get_arrays() for name, container in collected.items()}
    if score and not args.batch_eval_metrics:
        metrics = score(EvalPrediction(**arrays))
    if not isinstance(metrics, Mapping):
        raise BurnishError(f"compute_metrics must return a dict of metrics, not a {type(metrics).__name__}.")
    return PredictionOutput(arrays["predictions"], arrays["label_ids"], denumpify_detensorize(dict(metrics)))


def _predict_batch(trainer: TrainerAPI, policy: EngineModel, batch: Batch, rows: int) -> dict[str, Any]:
    args, outputs = trainer.args, {}
    inputs = FORMATS[args.kind].for_model(batch)
    values = {"label_ids": inputs.get(FORMATS[args.kind].labels or ""), "inputs": inputs.get("input_ids")}
    with running_module(policy, args, training=False) as module, torch.no_grad(), autocast(policy):
        if is_overridden(trainer, "compute_loss") or "loss" in args.include_for_metrics:
            loss, outputs = trainer.compute_loss(module, batch, return_outputs=True)
            values["losses"] = loss.repeat(rows)
        if "logits" not in outputs:
            outputs = forward(module, inputs)
    logits, reduce = outputs["logits"], trainer.preprocess_logits_for_metrics
    return values | {"predictions": reduce(logits, values["label_ids"]) if reduce else logits}
