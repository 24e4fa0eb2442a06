"""run.json, which identifies a run by its model, data and options. Every checkpoint has a copy."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import torch

from burnish.errors import BurnishError
from burnish.logs.files import write_results
from burnish.models import EngineModel
from burnish.models.files import read_json
from burnish.notices import notice
from burnish.ranks.collectives import Ranks
from burnish.runs.checkpoints import changes_between, check_same_run
from burnish.trainers.callbacks import TrainerAPI
from burnish.trainers.datasets import PreparedData
from burnish.trainers.models import ModelSet
from burnish.trainers.rewards import TrainerRewards

VERSION = 2
_FILE = "run.json"
_SAMPLES_PER_TENSOR = 256
# A checkpoint's position in the data and in its rollout is counted in batches, which these options define.
_BATCH_SHAPE = ("dataloader_drop_last", "num_generations", "num_iterations")
# These may change only together with the number of replicas, so that the total batch size can stay the same.
_BATCH_SIZE = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size"),
    "steps_per_generation",
)
# These only describe how a run was started. model_init_kwargs may also hold a hub token.
_UNRECORDED = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "allow_dataset_change"),
    "model_init_kwargs",
)


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json. `model`, `reference` and `dataset` are fingerprints, so their files may move.

    In distillation, `reference` identifies the teachers. `template_time` is the time that chat templates were
    given, in ISO format. Version 1 has none. `loaded_model` is the fingerprint from before a trainer's
    earlier calls of `train`, and is also accepted when resuming.
    """

    trainer: str
    model_name: str
    model: str
    reference: str | None
    lora: dict[str, Any] | None
    dataset: str
    options: dict[str, Any]
    template_time: str | None = None
    loaded_model: str | None = None

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        values = read_json(checkpoint / _FILE)
        if (version := values.pop("version", None)) not in range(1, VERSION + 1):
            raise BurnishError(
                f"{checkpoint / _FILE} has version {version}, and this Burnish reads up to {VERSION}: "
                "resume it with the release that wrote it."
            )
        return cls(**values)

    def write(self, folder: Path, **more: Any) -> None:
        write_results(folder / _FILE, {"version": VERSION} | dataclasses.asdict(self) | more)

    def resuming(self, checkpoint: Path, *, allow_dataset_change: bool) -> Self:
        """Returns this record as a continuation of the checkpoint's run, or raises if it is not one."""
        earlier = self.read(checkpoint)
        changes = changes_between({"replicas": 1} | earlier.options, self.options)
        fixed = _BATCH_SHAPE if "replicas" in changes else (*_BATCH_SIZE, *_BATCH_SHAPE)
        refused = self._differences(earlier) + [changes.pop(name) for name in fixed if name in changes]
        if self.dataset != earlier.dataset and self.trainer == earlier.trainer:
            if not refused and not allow_dataset_change:
                raise BurnishError(
                    f"{checkpoint} cannot be resumed as it was trained: {earlier._why_data_differs()}. Set "
                    "allow_dataset_change to continue from the same position in the new data."
                )
            if not refused:
                notice("the dataset differs from the checkpoint's, and is read from the same position")
            elif not allow_dataset_change:
                refused.append(earlier._why_data_differs())
        check_same_run(checkpoint, refused, changes)
        return dataclasses.replace(
            self, model_name=earlier.model_name, model=earlier.model, loaded_model=earlier.loaded_model
        )

    def _why_data_differs(self) -> str:
        reason = "the dataset has other rows, or they are tokenised or cut in another way"
        if self.template_time is None:
            reason += (
                ". An earlier release wrote the checkpoint, and this one corrected how some rows become "
                "tokens (see the changelog) and no longer lets the date in a chat template change"
            )
        return reason

    def _differences(self, earlier: Self) -> list[str]:
        if self.trainer != earlier.trainer:
            return [f"its trainer was {earlier.trainer}, and is now {self.trainer}"]
        found = []
        models = {self.model, self.loaded_model, self._model_behind_checkpoint()} - {None}
        if not models & {earlier.model, earlier.loaded_model}:
            found.append(
                f"the model was {earlier.model_name!r}, and {self.model_name!r} has other weights or another "
                "quantisation"
            )
        if self.reference != earlier.reference:
            found.append(
                f"{'the teacher' if self.trainer == 'distillation' else 'ref_model'} is not the same"
            )
        if self.lora and earlier.lora:
            lora = self.lora
            if earlier.template_time is None:  # Version 1 left out added tokens that fitted in spare rows.
                left_out = {"embed_tokens", "wte", "lm_head"} - set(earlier.lora["modules"])
                lora = lora | {"modules": [name for name in lora["modules"] if name not in left_out]}
            found += [f"LoRA's {change}" for change in changes_between(earlier.lora, lora).values()]
        elif self.lora or earlier.lora:
            found.append("it trained the full model, not LoRA" if self.lora else "it trained with LoRA")
        return found

    def _model_behind_checkpoint(self) -> str | None:
        """If the model is itself a checkpoint, returns the fingerprint of its run's initial model."""
        folder = Path(self.model_name)
        return self.read(folder).model if (folder / "checkpoint.json").is_file() else None


class RunRecorder:
    """Makes the `RunRecord` of each call of `train`, and checks it against the checkpoint that is resumed."""

    def __init__(
        self,
        trainer: TrainerAPI,
        ranks: Ranks,
        models: ModelSet,
        data: PreparedData,
        rewards: TrainerRewards | None,
    ) -> None:
        self._trainer, self._ranks, self._models, self._data = trainer, ranks, models, data
        self._rewards = rewards
        self._latest: RunRecord | None = None

    def begin_run(self, checkpoint: Path | None) -> RunRecord:
        if checkpoint:
            self._restore_template_time(RunRecord.read(checkpoint))
        record, earlier = self._describe(), self._latest
        fingerprints = {"model": record.model, "ref_model": record.reference, "train_dataset": record.dataset}
        self._ranks.require_same(
            {f"the fingerprint of {name}": value for name, value in fingerprints.items()}
            | {"the adapter": record.lora}
            | {name: record.options[name] for name in ("reward_funcs", "bf16")}
        )
        if earlier and self._models.is_policy_trained:
            record = dataclasses.replace(record, loaded_model=earlier.loaded_model or earlier.model)
        if checkpoint:
            if earlier:  # The weights have changed since this trainer first trained.
                record = dataclasses.replace(record, model=earlier.model, reference=earlier.reference)
            record = record.resuming(checkpoint, allow_dataset_change=self._trainer.args.allow_dataset_change)
        self._latest = record
        self._models.mark_policy_trained()
        return record

    def _describe(self) -> RunRecord:
        args, policy, reference = self._trainer.args, self._models.policy, self._models.reference
        references = [reference] if reference else self._models.teachers
        options = {name: value for name, value in args.honoured_values().items() if name not in _UNRECORDED}
        options |= {"bf16": policy.engine.bf16, "reward_funcs": self._rewards and self._rewards.scorer.names}
        options["replicas"] = policy.load_options.mesh.layout.replicas if policy.load_options.mesh else 1
        if loss := self._models.functions.get("policy_loss"):
            options["policy_loss"] = getattr(loss.function, "__qualname__", type(loss.function).__name__)
        options["lora_dropout"] = policy.lora and policy.lora.lora_dropout
        return RunRecord(
            trainer=args.kind,
            model_name=policy.source.name,
            model=_fingerprint(policy),
            reference=" ".join(map(_fingerprint, references)) or None,
            lora=_adapter(policy),
            dataset=self._dataset_fingerprint(),
            options=options,
            template_time=self._data.template_time.isoformat(),
        )

    def _dataset_fingerprint(self) -> str:
        rows: Any = self._data.train
        return str(rows.fingerprint())

    def _restore_template_time(self, earlier: RunRecord) -> None:
        """A chat template that writes today's date gets the checkpoint's date, so the rows stay the same."""
        writes_date = "strftime_now" in str(self._trainer.tokenizer.chat_template)
        if writes_date and earlier.template_time and self._dataset_fingerprint() != earlier.dataset:
            self._data.template_time = datetime.fromisoformat(earlier.template_time)


def layers_digest(shapes: Mapping[str, list[int]], sample_of: Callable[[str, int], torch.Tensor]) -> Any:
    """Hashes a sample of the layers' weights in bfloat16, so that the hash is the same in any precision."""
    digest = hashlib.sha256()
    for name, shape in sorted(shapes.items()):
        if re.search(r"\.\d+\.", name) and ".lora_" not in name:
            sample = sample_of(name, math.prod(shape) // _SAMPLES_PER_TENSOR + 1).to(torch.bfloat16)
            digest.update(f"{name} {shape} {sample.tolist()}".encode())
    return digest


def _fingerprint(model: EngineModel) -> str:
    digest = layers_digest(model.engine.shapes(), model.engine.sample)
    for name, weight in sorted(model.engine.quantized_weights(gathers=False).items()):
        sample = model.engine.sample(name, math.prod(weight.shape) // _SAMPLES_PER_TENSOR + 1)
        digest.update(f"{name} {weight.shape} {sample.tolist()}".encode())
    return str(digest.hexdigest())


def _adapter(model: EngineModel) -> dict[str, Any] | None:
    if model.lora is None:
        return None
    trained = model.engine.shapes(only_trained=True)
    modules = {re.sub(r"\.lora_([AB]|magnitude_vector)|\.(weight|bias)$", "", name) for name in trained}
    settings = {name: getattr(model.lora, name) for name in ("r", "lora_alpha", "use_rslora", "use_dora")}
    settings |= {
        name: value for name in ("rank_pattern", "alpha_pattern") if (value := getattr(model.lora, name))
    }
    settings |= model.lora.other_settings()
    return settings | {"modules": sorted({module.rpartition(".")[2] for module in modules})}
