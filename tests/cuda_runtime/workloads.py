"""The benchmarks' GPU workloads, for a stand-in without values."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tests.cuda_runtime.counts import Counts
from tests.cuda_runtime.runtime import take_counts
from tests.cuda_runtime.shapes import SHAPES, WORDS, tokenizer, write_model
from transformers import TrainerCallback

import burnish

WORKLOADS = ("sft", "sft-lora", "dpo", "grpo", "grpo-lora")
_OPTIONS: dict[str, dict[str, Any]] = {
    "SFT": {"per_device_train_batch_size": 16, "max_length": 1024},
    "DPO": {"per_device_train_batch_size": 32, "max_length": 1024},
    "GRPO": {"per_device_train_batch_size": 128, "num_generations": 8, "max_completion_length": 256},
}


@dataclass
class Report:
    steps: list[Counts]  # The first includes loading the model.
    plan: dict[str, int]
    most_tensor_bytes: int
    out_of_memory_retries: int

    @property
    def peak_bytes(self) -> int:
        return max(step.peak_bytes for step in self.steps)


class _StepCounter(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Counts] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(take_counts())


def random_reward(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def make_trainer(folder: Path, workload: str, model: str, options: Any = None, **arguments: Any) -> Any:
    """`options` go to the config, and `arguments` to the trainer."""
    kind, uses_lora = workload.partition("-")[0].upper(), workload.endswith("-lora")
    settings = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    if uses_lora:
        arguments.setdefault("peft_config", {"r": 16, "target_modules": "all-linear"})
    arguments.setdefault("train_dataset", _rows(kind))
    if kind == "GRPO":
        settings["beta"] = 0.04 if uses_lora else 0.0
        arguments.setdefault("reward_funcs", random_reward)
    settings |= _OPTIONS[kind] | (options or {})
    return getattr(burnish, f"{kind}Trainer")(
        write_model(
            folder / "model",
            SHAPES[model],
            float32=not uses_lora and not settings.get("bf16_stochastic_round"),
        ),
        args=getattr(burnish, f"{kind}Config")(output_dir=str(folder / "run"), **settings),
        processing_class=tokenizer(),
        **arguments,
    )


def measure(trainer: Any) -> Report:
    counter = _StepCounter()
    trainer.add_callback(counter)
    plan = trainer.engine.memory_plan()
    trainer.train()
    retries = sum(entry.get("out_of_memory_retries", 0) for entry in trainer.state.log_history)
    return Report(counter.steps, plan, torch.cuda.max_memory_allocated(), retries)


def run_workload(workload: str, model: str, options: Any = None) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        return measure(make_trainer(Path(folder), workload, model, options))


@dataclass(frozen=True)
class SmallGpuRun:
    """It has 8-bit Adam and, with an adapter, NF4 with double quantisation."""

    gib: float
    model: str
    workload: str
    tokens: int  # Of the one row, or of each of 8 completions.
    lora: dict[str, Any] | None = None


_RANK_32 = {"r": 32, "target_modules": "all-linear"}
_ON_ATTENTION = {"r": 16, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
SMALL_GPU_RUNS = {
    "qlora": SmallGpuRun(8, "Llama-3.1-8B", "sft-lora", 3500, _RANK_32),
    "qlora-long": SmallGpuRun(24, "Llama-3.1-8B", "sft-lora", 90000, _RANK_32),
    "qlora-grpo": SmallGpuRun(12, "Llama-3.1-8B", "grpo-lora", 1024, _RANK_32),
    "qlora-experts": SmallGpuRun(17.5, "Qwen3-30B-A3B", "sft-lora", 2048, _ON_ATTENTION),
    "lean": SmallGpuRun(80, "Qwen2.5-7B", "sft", 16384),
}


def run_on_small_gpu(folder: Path, name: str) -> Report:
    run = SMALL_GPU_RUNS[name]
    options: dict[str, Any] = {"optim": "adamw_8bit", "bf16_stochastic_round": not run.lora}
    arguments: dict[str, Any] = {"peft_config": run.lora}
    if run.lora:
        formats = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        arguments["quantization_config"] = {"load_in_4bit": True, **formats}
    if run.workload.startswith("grpo"):
        options |= {"per_device_train_batch_size": 8, "max_completion_length": run.tokens}
    else:
        options |= {"per_device_train_batch_size": 1, "max_length": run.tokens}
        arguments["train_dataset"] = [{"input_ids": [5] * run.tokens}] * 2
    return measure(make_trainer(folder, run.workload, run.model, options, **arguments))


def _rows(kind: str) -> list[dict[str, str]]:
    draws = random.Random(0)

    def text(tokens: int) -> str:
        return " " + " ".join(draws.choices(WORDS, k=tokens))

    # The trainers add an end token.
    if kind == "SFT":
        return [{"text": text(1023)} for _ in range(16)]
    if kind == "DPO":
        return [{"prompt": text(512), "chosen": text(255), "rejected": text(255)} for _ in range(32)]
    return [{"prompt": text(128)} for _ in range(16)]
