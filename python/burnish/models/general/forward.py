"""Calls a module's own `forward`, with its hooks, and picks from the result what the engine needs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from burnish.errors import BurnishError
from burnish.models import modules
from burnish.models.general.overrides import Override, overriding


@dataclass
class Result:
    # [rows, tokens, any]: the head's input if the head is intercepted, and otherwise logits or scores.
    state: torch.Tensor
    output: Any
    router_logits: torch.Tensor | None = None  # [layers, rows * tokens, experts]


class Forward:
    """`head` is the language head, or a classifier's head that scores each token. It may be None."""

    def __init__(self, module: Any, device: torch.device, *, is_classifier: bool, images: Any) -> None:
        self.module, self.base, self.device = module, modules.base_of(module), device
        self.is_classifier, self.images = is_classifier, images
        self.head: Any = (
            getattr(self.base, "score", None) if is_classifier else self.base.get_output_embeddings()
        )
        self.intercepts_head = False
        self.config = self.base.config.get_text_config()
        named = inspect.signature(self.base.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
        self._takes = lambda name: takes_any or name in named
        self._image_encoders = [
            each for each in module.modules() if hasattr(type(each), "get_image_features")
        ]

    def __call__(self, tokens: torch.Tensor, *, router_logits: bool = False, **inputs: Any) -> Result:
        inputs = {"use_cache": False, "return_dict": True} | inputs
        if router_logits or getattr(self.config, "output_router_logits", False):
            inputs["output_router_logits"] = router_logits
        inputs = {name: value for name, value in inputs.items() if self._takes(name) and value is not None}
        seen: list[torch.Tensor] = []
        with ExitStack() as hooks:
            if self.intercepts_head and self.is_classifier:
                hooks.enter_context(self.head.register_forward_hook(lambda *call: seen.append(call[2])))
            elif self.intercepts_head:
                hooks.enter_context(self.head.register_forward_pre_hook(_taking_input(seen)))
            output = self.module(input_ids=tokens, **inputs)
        if self.intercepts_head:
            [state] = seen
        else:
            state = output["logits"].unsqueeze(1) if self.is_classifier else output["logits"]
        # Prompt tuning puts tokens of its own first.
        result = Result(state[:, -tokens.shape[1] :], output)
        if router_logits and (
            layers := [one for one in output.get("router_logits") or () if one is not None]
        ):
            result.router_logits = torch.stack([one.reshape(tokens.numel(), one.shape[-1]) for one in layers])
        return result

    def rows(self, rows: Sequence[Sequence[int]], images: int = 0, **inputs: Any) -> Result:
        """Runs sequences as rows, padded at their ends. Only a single row may have `images`."""
        if images:
            row, image_inputs = self.images.inputs(images, rows[0], self.base.config)
            rows = [row]
            inputs |= {name: self._placed(value) for name, value in image_inputs.items()}
        length = max(map(len, rows))
        tokens = self.tensor([[*row, *[row[-1]] * (length - len(row))] for row in rows])
        # A causal model needs no mask for what comes after a row's end.
        inputs.setdefault("attention_mask", torch.ones_like(tokens))
        return self(tokens, **inputs)

    def outputs_of(self, state: torch.Tensor, positions: Sequence[int]) -> torch.Tensor:
        """Selects positions of one row's state."""
        if self.is_classifier and not self.intercepts_head:
            if len(positions) > 1:
                raise BurnishError(
                    f"{type(self.base).__name__} scores only whole texts, but a critic must score each "
                    "token: use a decoder with a `score` head."
                )
            return state[: len(positions)]
        return state[self.tensor(positions)]

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    @contextmanager
    def sharing_image_features(self, features: dict[Any, Any], images: int) -> Iterator[None]:
        """For one call, takes the images' features from `features`, or puts them there."""
        calls = iter(range(2**31))

        def override(encoder: Any) -> Override:
            encode = encoder.get_image_features

            def remembered(*arguments: Any, **keywords: Any) -> Any:
                if (key := (images, next(calls))) not in features:
                    features[key] = encode(*arguments, **keywords)
                return features[key]

            return vars(encoder), "get_image_features", remembered

        with overriding(list(map(override, self._image_encoders))):
            yield

    def _placed(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        dtype = self.base.get_input_embeddings().weight.dtype
        return value.to(self.device, dtype if value.is_floating_point() else value.dtype)


def _taking_input(seen: list[torch.Tensor]) -> Any:
    """Returns a hook that keeps the head's input, and leaves the head no token to compute."""

    def hook(_module: Any, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        seen.append(arguments[0])
        return (arguments[0][:, :0],)

    return hook
