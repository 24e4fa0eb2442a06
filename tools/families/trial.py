"""Compares Burnish with transformers on one model."""

import contextlib
import io
import logging
import random
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from tools.families.configs import tiny_config

import burnish
from burnish.models import ModelSource

TOLERANCE = 1e-4
_WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(97))]


@dataclass
class Outcome:
    model_type: str
    status: str  # "equal", "refused", "wrong", "crashed", or "not run" if transformers cannot run it
    detail: str = ""


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, **details: Any) -> None:
        named = details["model"].named_parameters()
        self.values = {name: one.grad.clone() for name, one in named if one.grad is not None}


def word_tokenizer() -> Any:
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(_WORDS)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def tiny_model(model_type: str) -> Any:
    """Noise on every weight gives each branch an effect, even one that starts at zero."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def token_rows() -> list[list[int]]:
    """Four rows of mixed length, of which two share a prefix."""
    draws = random.Random(0)
    rows = [draws.choices(range(3, len(_WORDS)), k=length) for length in (37, 9, 30, 33)]
    rows[2][:20] = rows[0][:20]
    return rows


def reference_loss(model: Any, rows: list[list[int]]) -> torch.Tensor:
    """SFT's loss from one row at a time, with the balance loss that TRL adds."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    config = model.config.get_text_config()
    weight = getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") else 0
    total, routed = torch.zeros(()), list[Any]()
    for row in map(torch.tensor, rows):
        inputs = {"input_ids": row[None], "attention_mask": torch.ones_like(row)[None], "use_cache": False}
        output = model(**inputs, **{"output_router_logits": True} if weight else {})
        total = total + torch.nn.functional.cross_entropy(output.logits[0, :-1], row[1:], reduction="sum")
        routed += [
            one.flatten(0, -2) for one in (weight and output.get("router_logits")) or () if one is not None
        ]
    loss = total / sum(len(row) - 1 for row in rows)
    if not routed:
        return loss
    balance: Any = load_balancing_loss_func(tuple(routed), routed[0].shape[1], config.num_experts_per_tok)
    return loss + weight * torch.as_tensor(balance)


def try_model(model_type: str, folder: Path, **options: Any) -> Outcome:
    rows = token_rows()
    try:
        model = tiny_model(model_type).train()
        loss = reference_loss(model, rows)
        loss.backward()
    except Exception as error:  # Whatever transformers raises, Burnish has nothing to be compared with.
        return Outcome(model_type, "not run", _first_line(error))
    expected = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    model.zero_grad()
    options = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "model_impl": "transformers",
    } | options
    try:
        problem = _sft_problem(model, rows, float(loss.detach()), expected, folder / "sft", options)
        problem = problem or _grpo_problem(model, folder / "grpo", options)
    except burnish.BurnishError as error:
        return Outcome(model_type, "refused", str(error).partition("\n")[0])
    except Exception as error:
        return Outcome(model_type, "crashed", _first_line(error))
    return Outcome(model_type, "wrong" if problem else "equal", problem)


def quietly(model_type: str) -> Outcome:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        return try_model(model_type, Path(folder))


def _sft_problem(
    model: Any,
    rows: list[list[int]],
    loss: float,
    expected: dict[str, torch.Tensor],
    folder: Path,
    options: dict[str, Any],
) -> str:
    """Micro-batches of 80 tokens split the batch, and each layer is recomputed."""
    found = Gradients()
    config = burnish.SFTConfig(
        str(folder),
        learning_rate=0,
        per_device_train_batch_size=len(rows),
        micro_batch_tokens=80,
        activation_checkpointing=True,
        max_length=None,
        **options,
    )
    dataset = [{"input_ids": row} for row in rows]
    trainer = burnish.SFTTrainer(
        model, config, train_dataset=dataset, processing_class=word_tokenizer(), callbacks=[found]
    )
    trainer.train()
    if not abs(trainer.state.log_history[0]["loss"] - loss) <= TOLERANCE * loss:
        return f"the loss is {trainer.state.log_history[0]['loss']}, not {loss}"
    largest = max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in found.values.items():
        wanted = expected.get(name, torch.zeros_like(gradient))
        # A gradient that is zero but for rounding, such as that of a key's bias, has no relative error.
        if (
            not (error := float((gradient - wanted).norm()) / max(float(wanted.norm()), largest / 100))
            <= TOLERANCE
        ):
            return f"the gradient of {name} is off by {error:.1e}"
    return "".join(f"{name} has no gradient" for name in sorted(expected.keys() - found.values.keys())[:1])


def _grpo_problem(model: Any, folder: Path, options: dict[str, Any]) -> str:
    """After a step, greedy decoding must pick what the saved model's plain forward pass would."""
    prompts = [row[:length] for row, length in zip(token_rows(), (17, 5, 17), strict=False)]
    config = burnish.GRPOConfig(
        str(folder),
        per_device_train_batch_size=6,
        num_generations=2,
        max_completion_length=6,
        learning_rate=1e-3,
        beta=0.1,
        **options,
    )
    model.generation_config = transformers.GenerationConfig()
    trainer = burnish.GRPOTrainer(
        model,
        lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        config,
        [{"input_ids": prompt} for prompt in prompts],
        processing_class=word_tokenizer(),
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    if not (logged["grad_norm"] > 0 and abs(logged["kl"]) < 1e-6):
        return f"GRPO's first step has the gradient norm {logged['grad_norm']} and the KL {logged['kl']}"
    sampling = '{"temperature": 0, "max_completion_length": 6, "num_generations": 1, "stop_token_ids": []}'
    completions = trainer.engine_model.generate(prompts, sampling)
    trainer.save_model()
    ModelSource.of(folder)
    saved = type(model).from_pretrained(folder, dtype=torch.float32)
    for prompt, completion in zip(prompts, completions, strict=True):
        for done, token in enumerate(completion):
            tokens = torch.tensor([prompt + completion[:done]])
            logits = (
                saved(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
                .logits[0, -1]
                .detach()
            )
            if not logits.max() - logits[token] <= 10 * TOLERANCE:
                return f"greedy decoding differs at token {done + 1}"
    return ""


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
