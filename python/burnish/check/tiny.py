"""Tiny random models and short runs of them, through the public API. Nothing is downloaded."""

import contextlib
import random
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import burnish
from burnish.check.worker import Job

FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gpt2")
RL_TRAINERS = ("GRPO", "RLOO", "PPO", "PRIME")
TRAINERS = ("SFT", "Reward", "DPO", *RL_TRAINERS, "KTO", "ORPO", "CPO", "Distillation")
WORDS = ["</s>", *(f"w{index}" for index in range(1, 64))]
BATCH = 8

_OPTIONS = {
    "max_steps": 2,
    "per_device_train_batch_size": BATCH,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "constant",
    # With the usual epsilon, Adam would magnify the rounding error of a gradient near 0 to a whole step.
    "adam_epsilon": 1e-2,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "overwrite_output_dir": True,
}
_RL_OPTIONS = {"num_generations": 4, "max_completion_length": 5}
_TRAINER_OPTIONS: dict[str, dict[str, Any]] = {
    "GRPO": {"beta": 0.1},
    "Distillation": _RL_OPTIONS | {"beta": 0.5},
    "PPO": {"num_ppo_epochs": 1},
    "PRIME": {"oversample_factor": 1, "prm_learning_rate": 1e-2},
}


@dataclass(frozen=True)
class Run:
    """A trainer with its model and data. `shape` overrides the model's config, and `options` its own."""

    kind: str
    family: str = "qwen2"
    lora: bool = False
    shape: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    most_words: int = 20

    def model_folder(self, job: Job) -> Path:
        folder = Path(job.folder, _name("model", self.kind == "Reward", self.family, self.shape))
        if not folder.exists():
            # Two ranks may both write it, and then the second rename fails.
            staging = Path(tempfile.mkdtemp(dir=job.folder))
            self._model().save_pretrained(staging, save_original_format=False)
            with contextlib.suppress(OSError):
                staging.rename(folder)
            shutil.rmtree(staging, ignore_errors=True)
        return folder

    def trainer(self, job: Job, **options: Any) -> Any:
        """Runs on the job's device, unless `options` say otherwise."""
        is_rl = self.kind in RL_TRAINERS
        options = (
            _OPTIONS
            | (_RL_OPTIONS if is_rl else {})
            | _TRAINER_OPTIONS.get(self.kind, {})
            | {"use_cpu": job.device == "cpu", "use_fused_kernels": job.has_kernels}
            | self.options
            | options
        )
        if self.kind == "PRIME":
            options["prm_use_fused_kernels"] = options["use_fused_kernels"]
        options.setdefault("output_dir", str(Path(job.folder, _name("run", self, options))))
        arguments: dict[str, Any] = {"reward_funcs": low_token_share} if is_rl else {}
        if self.kind == "Distillation":
            arguments["teacher_model"] = str(Run("SFT", "qwen3", shape={"hidden_size": 96}).model_folder(job))
        if self.lora:
            arguments["peft_config"] = {"r": 4, "lora_dropout": 0.1, "target_modules": "all-linear"}
        config = getattr(burnish, f"{self.kind}Config")(**options)
        return getattr(burnish, f"{self.kind}Trainer")(
            str(self.model_folder(job)),
            args=config,
            train_dataset=self.rows(),
            processing_class=_tokenizer(),
            **arguments,
        )

    def update(self, job: Job, trainer: Any) -> list[torch.Tensor]:
        """Trains, saves the model, and returns how far each saved weight has moved. Only rank 0 gets them."""
        trainer.train()
        trainer.save_model()
        if not trainer.is_world_process_zero():
            return []
        folder = Path(trainer.args.output_dir)
        if self.lora:
            # Each lora_B starts at zero.
            adapter = load_file(folder / "adapter_model.safetensors")
            return [adapter[name] for name in sorted(adapter) if "lora_B" in name]
        start, end = _read_weights(self.model_folder(job)), _read_weights(folder)
        return [end[name] - start[name] for name in sorted(start)]

    def reference_update(self, job: Job) -> list[torch.Tensor]:
        """The update of one process on the CPU, with the plain operators, in float32."""
        folder = tempfile.mkdtemp(dir=job.folder)
        return self.update(job, self.trainer(job, use_cpu=True, use_fused_kernels=False, output_dir=folder))

    def rows(self) -> list[dict[str, str]]:
        draws = random.Random(0)

        def text() -> str:
            return " " + " ".join(draws.choices(WORDS[1:], k=draws.randint(2, self.most_words)))

        columns = {"SFT": ["text"], "Reward": ["chosen", "rejected"]}
        columns |= {kind: ["prompt", "chosen", "rejected"] for kind in ("DPO", "KTO", "ORPO", "CPO")}
        return [{name: text() for name in columns.get(self.kind, ["prompt"])} for _ in range(2 * BATCH)]

    def _model(self) -> Any:
        shape: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        if self.family == "gpt2":
            shape |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        else:
            shape |= {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
        if self.family == "mistral":
            shape["sliding_window"] = 9
        shape |= {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(self.family, initializer_range=0.1, **shape | self.shape)
        torch.manual_seed(0)
        if self.kind == "Reward":
            config.num_labels = 1
            return transformers.AutoModelForSequenceClassification.from_config(config)
        return transformers.AutoModelForCausalLM.from_config(config)


def low_token_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of a completion's tokens that are among the first 16 words."""
    return [sum(1 <= token % len(WORDS) <= 16 for token in ids) / len(ids) for ids in completion_ids]


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """A sharded or pipelined run saves several files."""
    files = map(load_file, folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def _tokenizer() -> Any:
    """Each of `WORDS` is one token. Only the first is special, so decoding drops no other."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=WORDS[0], eos_token=WORDS[0])


def _name(kind: str, *values: object) -> str:
    """A folder name that is the same on every rank."""
    return f"{kind}-{zlib.crc32(repr(values).encode()):08x}"
