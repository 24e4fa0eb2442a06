"""Compares an exported model, as transformers loads it, with the trained model in the engine."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from burnish.configs.export import ExportConfig
from burnish.errors import BurnishError
from burnish.export.merging import head_of
from burnish.generation import encode_prompts
from burnish.models import LoadOptions, ModelSource, load_model
from burnish.models.general.loading import load_module
from burnish.models.tokens import load_tokenizer, stop_token_ids

ANSWER_TOKENS = 24
_PROMPTS = ("What is the capital of France?", "What is 17 plus 25?", "Write one sentence about the sea.")
# These are limits on the mean KL divergence in nats, or on the error of a classifier's scores. Rounding to 16
# bits stays well below the second, unless a model is too sensitive to be served in that dtype.
_MAX_ERROR_IN_FLOAT32, _MAX_ERROR_IN_16_BITS = 1e-4, 0.05


@dataclass(frozen=True)
class TrainedOutputs:
    """The trained model's greedy `answers` to some prompts, and its logits at their tokens or its scores."""

    texts: Sequence[str]
    template_options: dict[str, Any]
    prompts: list[list[int]]
    answers: list[list[int]]
    outputs: list[torch.Tensor]
    stop_token_ids: list[int]
    bf16: bool

    @classmethod
    def of(
        cls, source: ModelSource, tokenizer: Any, template_options: dict[str, Any], args: ExportConfig
    ) -> Self:
        texts, stops = args.check_prompts or _PROMPTS, stop_token_ids(tokenizer, source)
        prompts = _encode(tokenizer, texts, template_options)
        options = LoadOptions(use_cpu=args.use_cpu, bf16=args.bf16, trainable=False)
        try:
            engine = load_model(source.copied(), options, head=head_of(source)).engine
        except BurnishError as error:
            if "memory" not in str(error):
                raise
            raise BurnishError(f"{error} Or set check to false, which loads no model.") from error
        if source.is_classifier:
            return cls(
                texts,
                template_options,
                prompts,
                [[] for _ in prompts],
                list(engine.scores(prompts).cpu()),
                stops,
                engine.bf16,
            )
        sampling = {"temperature": 0, "max_completion_length": ANSWER_TOKENS, "stop_token_ids": stops}
        answers = engine.generate(prompts, json.dumps(sampling))
        logits = [
            engine.logits(prompt + answer[:-1])[-len(answer) :].to("cpu", copy=True)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return cls(texts, template_options, prompts, answers, logits, stops, engine.bf16)

    def check(self, folder: Path, trust_remote_code: bool) -> str:
        """Raises unless the model in the folder agrees to within rounding. Returns the figures in words."""
        source = ModelSource.of(folder, {"dtype": "auto"}, trust_remote_code)
        tokenizer = load_tokenizer(source, trust_remote_code)
        is_same = _encode(tokenizer, self.texts, self.template_options) == self.prompts
        if not is_same or stop_token_ids(tokenizer, source) != self.stop_token_ids:
            raise BurnishError(
                "The export failed its check: its tokenizer gives other tokens than the trained model's."
            )
        ours, theirs = torch.cat(self.outputs), self._outputs_of(source)
        if source.is_classifier:
            most = float((ours - theirs).abs().max())
            error = most / max(float(ours.abs().max()), 1)
            found = f"the scores of {len(ours)} texts differ from the trained model's by at most {most:.2g}"
        else:
            ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
            error = abs(float((ours.exp() * (ours - theirs)).sum(-1).mean()))
            same = int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            found = (
                f"the likeliest token is the trained model's at {same} of {len(ours)} positions in "
                f"{len(self.prompts)} answers, and the mean KL divergence from that model is {error:.2g}"
            )
        is_float32 = source.dtype == "float32"
        if not error <= (_MAX_ERROR_IN_FLOAT32 if is_float32 and not self.bf16 else _MAX_ERROR_IN_16_BITS):
            advice = (
                "Set dtype to float32, or set"
                if not is_float32
                else "Set bf16 to false, or set"
                if self.bf16
                else "Set"
            )
            raise BurnishError(
                f"The export failed its check, so nothing was written: in {source.dtype}, {found}. "
                f"{advice} check to false to keep it anyway."
            )
        return f"In transformers, {found}."

    @torch.no_grad()
    def _outputs_of(self, source: ModelSource) -> torch.Tensor:
        module = load_module(source, scores=source.is_classifier, bf16=self.bf16).eval()
        outputs = []
        for prompt, answer in zip(self.prompts, self.answers, strict=True):
            logits = module(input_ids=torch.tensor([prompt + answer[:-1]])).logits[0].float()
            outputs.append(logits if source.is_classifier else logits[-len(answer) :])
        return torch.cat(outputs)


def _encode(tokenizer: Any, texts: Sequence[str], template_options: dict[str, Any]) -> list[list[int]]:
    prompts = [[{"role": "user", "content": text}] if tokenizer.chat_template else text for text in texts]
    return encode_prompts(tokenizer, prompts, template_options).tokens
