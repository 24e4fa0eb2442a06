"""GRPO, SFT, DPO and distillation. Burnish and TRL share an interface, so one script drives both."""

import importlib
import itertools
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import datasets
import peft
import torch
import transformers

from benchmarks import meters, models
from benchmarks.job import GIB, Job, Measurement, Size
from benchmarks.texts import RowGenerator

LORA_BETA = 0.04


class StepClock(transformers.TrainerCallback):
    """Times each step from the end of the previous one, so data loading and logging count too."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._times.append(meters.now(self._device))

    on_train_begin = on_step_end

    def seconds(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self._times)]


def grpo(job: Job, **arguments: Any) -> Measurement:
    size, draws = job.size, random.Random(0)
    generated: list[int] = []

    def random_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        generated.append(sum(map(len, completion_ids)))
        return [draws.random() for _ in completion_ids]

    options: dict[str, Any] = {
        "shuffle_dataset": False,
        "num_generations": size.samples,
        "max_completion_length": size.new_tokens,
        "beta": LORA_BETA if size.lora_rank else 0.0,
    }
    stop_ids = _stop_ids(job)
    completions = len(size.lengths) * size.samples
    options |= _peer_stop_options(job, stop_ids)
    run = Run(
        job, "GRPO", RowGenerator.prompts, completions, options, reward_funcs=random_reward, **arguments
    )
    run.set_stop_ids(stop_ids)

    # With LoRA the reference's pass takes the place of the weight gradients.
    measured = run.measure(passes=3)
    new_tokens = round(statistics.mean(generated[job.warm_up_steps :]))
    if not size.stops_early:
        return replace(measured, generated_tokens=new_tokens)
    prompt_tokens = round((measured.tokens - statistics.mean(generated)) / size.samples)
    return replace(
        measured,
        tokens=prompt_tokens * size.samples + new_tokens,
        generated_tokens=new_tokens,
        flops=models.needed_flops(job, 3, (prompt_tokens, new_tokens)),
        is_uneven=True,
    )


def grpo_with_python_loss(job: Job) -> Measurement:
    from burnish import policy_loss

    @policy_loss(per_token=True, zero_without_advantage=True)
    def clipped(
        log_probs: torch.Tensor, old_log_probs: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        ratio = (log_probs - old_log_probs).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)

    return grpo(job, policy_loss=clipped)


def distillation(job: Job) -> Measurement:
    size = job.size
    assert size.teacher
    teacher = replace(job, size=replace(size, model=size.teacher))
    options = {"shuffle_dataset": False, "max_completion_length": size.new_tokens} | _peer_stop_options(
        job, []
    )
    run = Run(
        job,
        "Distillation",
        RowGenerator.prompts,
        len(size.lengths),
        options,
        teacher_model=models.locate(teacher)[0],
    )
    run.set_stop_ids([])
    measured = run.measure(passes=3)
    losses = [f"{log['loss']:.3f}" for log in run.trainer.state.log_history if "loss" in log]
    return replace(
        measured, flops=measured.flops + models.needed_flops(teacher, 1), note=f"losses {', '.join(losses)}"
    )


def _peer_stop_ids(job: Job, stop_ids: list[int]) -> list[int]:
    # No token has the id that is past the vocabulary.
    return stop_ids or [models.read_config(job).vocab_size]


def _peer_stop_options(job: Job, stop_ids: list[int] | None) -> dict[str, Any]:
    if not job.is_peer or stop_ids is None:
        return {}
    if job.options.get("use_vllm"):
        return {"generation_kwargs": {"ignore_eos": True, "stop_token_ids": stop_ids}}
    return {"generation_kwargs": {"eos_token_id": _peer_stop_ids(job, stop_ids)}}


def _stop_ids(job: Job) -> list[int] | None:
    """The tokens that end a completion, or None for the model's own."""
    size = job.size
    if not size.stops_early:
        # The sides sample different tokens, so their work is equal only if no completion stops early.
        return []
    if not size.median_new_tokens:
        return None
    # Random weights sample almost uniformly, so a share of the vocabulary gives geometric lengths.
    vocabulary = models.read_config(job).vocab_size
    return list(range(vocabulary - round(vocabulary * math.log(2) / size.median_new_tokens), vocabulary))


def sft(job: Job) -> Measurement:
    run = Run(job, "SFT", RowGenerator.chats, len(job.size.lengths), {"max_length": job.size.max_length})
    return run.measure(passes=2 if job.size.lora_rank else 3)


def dpo(job: Job) -> Measurement:
    # The fourth pass is the reference's.
    return Run(job, "DPO", RowGenerator.pairs, len(job.size.lengths), {"max_length": None}).measure(passes=4)


class Run:
    """A trainer of either library, which gets the same rows in every step. `batch` is a step's size."""

    def __init__(
        self,
        job: Job,
        kind: str,
        write: Callable[[RowGenerator, Size], list[dict[str, Any]]],
        batch: int,
        options: dict[str, Any],
        **arguments: Any,
    ) -> None:
        library = importlib.import_module("trl" if job.is_peer else "burnish")
        config_class, trainer_class = getattr(library, f"{kind}Config"), getattr(library, f"{kind}Trainer")
        name, tokenizer = models.locate(job)
        arguments.setdefault("processing_class", tokenizer)
        rows = datasets.Dataset.from_list(write(RowGenerator(tokenizer), job.size) * job.all_steps)
        if job.size.lora_rank:
            arguments["peft_config"] = peft.LoraConfig(
                r=job.size.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            # A frozen base needs no float32 copy.
            if job.is_peer and job.bf16:
                options = options | {"model_init_kwargs": {"dtype": "bfloat16"}}
        if job.size.is_4bit:
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=models.compute_dtype(job),
            )
        self._job, self._clock = job, StepClock(job.device)
        self._start_bytes = meters.reset_peak(job.device)
        self.trainer = trainer_class(
            model=name,
            args=config_class(**_common_options(job, batch) | options | job.options),
            train_dataset=rows,
            callbacks=[self._clock],
            **arguments,
        )

    def set_stop_ids(self, stop_ids: list[int] | None) -> None:
        """None keeps the model's own."""
        trainer = self.trainer
        if stop_ids is not None and self._job.is_peer:
            trainer.eos_token_ids = _peer_stop_ids(self._job, stop_ids)
        elif stop_ids is not None:
            trainer._data.stop_token_ids = trainer._changes.engine_options["stop_token_ids"] = stop_ids

    def measure(self, passes: int) -> Measurement:
        job = self._job
        self.trainer.train()
        tokens = max(log.get("num_tokens", 0) for log in self.trainer.state.log_history)
        return Measurement(
            step_seconds=self._clock.seconds()[job.warm_up_steps :],
            peak_bytes=meters.peak_bytes(job.device),
            tokens=round(tokens / job.all_steps),
            flops=models.needed_flops(job, passes),
            start_bytes=self._start_bytes,
            note=self._describe_ranks() if job.ranks else "",
        )

    def _describe_ranks(self) -> str:
        logs = [log for log in self.trainer.state.log_history if "state_bytes" in log][
            self._job.warm_up_steps :
        ]
        note = f"state {logs[0]['state_bytes'] / GIB:.3f} GiB"
        if "pipeline/idle_share" not in logs[0]:
            return note
        idle, simulated = (
            statistics.median(log[f"pipeline/{name}_share"] for log in logs)
            for name in ("idle", "simulated_idle")
        )
        return f"{note}; idle {idle:.1%}, simulated {simulated:.1%}"


def plain_sft(job: Job) -> Measurement:
    """A bare loop over a transformers model, with no float32 copy of its weights. Chats have one length."""
    name, tokenizer = models.locate(job)
    chats = [row["messages"] for row in RowGenerator(tokenizer).chats(job.size)]
    tokens = tokenizer.apply_chat_template(chats, return_tensors="pt")["input_ids"].to(job.device)
    meters.reset_peak(job.device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=models.compute_dtype(job))
    optimizer = torch.optim.AdamW(model.to(job.device).train().parameters(), lr=2e-5, fused=True)

    def step() -> None:
        for rows in tokens.split(job.size.micro_batch):
            (model(input_ids=rows, labels=rows, use_cache=False).loss * len(rows) / len(tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    seconds = meters.time_steps(step, job)
    return Measurement(seconds, meters.peak_bytes(job.device), tokens.numel(), models.needed_flops(job, 3))


def _common_options(job: Job, batch: int) -> dict[str, Any]:
    # The experts' balance loss is pooled over a per-device batch, so then both sides need the same one.
    has_experts = hasattr(models.read_config(job), "num_experts")
    micro_batch = job.size.micro_batch if job.is_peer or has_experts else batch
    if batch % micro_batch:
        raise ValueError(f"--micro-batch is {micro_batch}, but must divide the step's {batch} rows.")
    options = {
        "output_dir": str(job.scratch / "output"),
        "max_steps": job.all_steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "train_sampling_strategy": "sequential",
        "use_cpu": job.device == "cpu",
        "bf16": job.bf16,
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return options | ({"gradient_checkpointing": False} if job.is_peer else {"overwrite_output_dir": True})
