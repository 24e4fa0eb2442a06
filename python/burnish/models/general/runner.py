"""Runs the engine's batches through a module, each in the fastest way that the probe finds exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from burnish import _engine
from burnish.data.tokenized import IGNORED_LABEL
from burnish.models import modules
from burnish.models.general import operators, probe
from burnish.models.general.cache import ModuleCache, Text
from burnish.models.general.forward import Forward
from burnish.models.general.overrides import Override, buffers_on, mode, overriding, seeded, using_weights
from burnish.models.general.probe import Probe
from burnish.models.general.structure import adapter_dropouts, decoder_layers
from burnish.notices import notice

# Rows share a call if the shortest has at least this share of the longest's tokens.
_MIN_PADDED_SHARE = 0.75


@dataclass
class Outputs:
    state: torch.Tensor  # [outputs, any]
    router_logits: torch.Tensor | None = None
    own_loss: torch.Tensor | None = None


@dataclass
class Pass:
    """One micro-batch. `keys` has the random key of each token of the call that is under way."""

    call: _engine.ModuleCall
    sequences: list[_engine.HostSequence]
    keys: torch.Tensor | None = None
    lengths: torch.Tensor | None = None  # These are the lengths of those tokens' sequences.
    overrides: list[Override] = field(default_factory=list)


class ModuleRunner:
    """Implements the `ModuleRunner` protocol of _engine.pyi."""

    forward_pass: Forward
    probe: Probe

    def __init__(self, parameters: Sequence[torch.nn.Parameter], kept_in_float32: Sequence[bool]) -> None:
        self._parameters, self._kept_in_float32 = parameters, kept_in_float32
        self.has_own_loss = self.has_paged_cache = self.needs_autocast = False
        self.has_adapter_dropout = True
        self.neftune_noise_alpha: float | None = None
        self.unblocked: Callable[[], AbstractContextManager[Any]] = nullcontext

    def attach(self, forward: Forward, checks: Probe) -> None:
        """Reads the module's structure. Call it again after that has changed."""
        module = forward.module
        self.forward_pass, self.probe = forward, checks
        self._modes = {training: mode(module, training=training) for training in (False, True)}
        own = {
            id(one)
            for one, is_kept in zip(self._parameters, self._kept_in_float32, strict=True)
            if not is_kept
        }
        plain = filter(operators.is_plain_linear, module.modules())
        self._linears = [
            each
            for each in plain
            if all(id(one) in own for one in each.parameters()) and each is not forward.head
        ]
        self._layers, self._dropouts = decoder_layers(module), adapter_dropouts(module)
        self._has_seen_images = False
        self._noticed: set[str] = set()
        self.clear_cache()

    def clear_cache(self) -> None:
        self._cache, self._is_paged = ModuleCache(self.forward_pass), True

    @contextmanager
    def with_weights(
        self, weights: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None] = ()
    ) -> Iterator[None]:
        forward, dtype = self.forward_pass, weights[0].dtype
        # Only an offloaded model's buffers are on another device, and only a loaded one's in another dtype.
        overrides = buffers_on(forward.module, forward.device, dtype)
        with self.unblocked(), using_weights(self._parameters, self._widened(weights), gradients):
            # Autocast is for a script's calls, in which the trained weights are float32.
            if "forward" in vars(base := forward.base):
                overrides.append((vars(base), "forward", modules.forward_without_autocast(base)))
            with overriding(overrides):
                yield

    def forward(self, call: _engine.ModuleCall, weights: list[torch.Tensor]) -> _engine.ModuleOutput:
        current = Pass(call, call.sequences)
        with self.with_weights(weights):
            run = self._choose(current)
            with self.running(current), torch.set_grad_enabled(call.has_backward):
                outputs = run(current)
        self._notice_failures()
        is_fused = self.forward_pass.intercepts_head and not self.forward_pass.is_classifier
        with torch.set_grad_enabled(call.has_backward):
            state = outputs.state.to(weights[0].dtype) if is_fused else outputs.state

        def backward(
            gradient: torch.Tensor, loss: torch.Tensor | None, sums: list[torch.Tensor | None]
        ) -> None:
            roots = [(state, gradient), *([] if loss is None else [(loss, torch.ones_like(loss))])]
            if roots := [(root, seed) for root, seed in roots if root.requires_grad]:
                # Layers that are recomputed need the module as it was in the forward pass.
                with self.with_weights(weights, sums), overriding(current.overrides):
                    torch.autograd.backward([root for root, _ in roots], [seed for _, seed in roots])

        return state, outputs.router_logits, outputs.own_loss, backward

    @contextmanager
    def running(self, current: Pass, *, training: bool | None = None) -> Iterator[None]:
        call, forward = current.call, self.forward_pass
        training = call.is_training if training is None else training
        overrides = current.overrides
        overrides += self._modes[training]
        overrides += [
            (vars(each), "forward", partial(operators.linear, call, each)) for each in self._linears
        ]
        for site, dropout in enumerate(
            self._dropouts if call.is_training and self.has_adapter_dropout else ()
        ):
            overrides.append((vars(dropout), "forward", partial(_drop, current, site, dropout.p)))
        for layer in self._layers[: call.recomputed_layers] if call.has_backward else ():
            overrides.append((vars(layer), "forward", partial(_recomputed, current, layer.forward)))
        with ExitStack() as stack:
            stack.enter_context(overriding(overrides))
            if call.dropout_keys is not None:
                stack.enter_context(seeded(int(call.dropout_keys[-1]) % 2**63, forward.device))
            if call.is_training and self.neftune_noise_alpha:
                noise = partial(_add_noise, current, self.neftune_noise_alpha)
                stack.enter_context(forward.base.get_input_embeddings().register_forward_hook(noise))
            if self.needs_autocast:
                stack.enter_context(torch.autocast(forward.device.type, torch.bfloat16))
            yield

    def _widened(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [
            one.float() if is_kept else one
            for one, is_kept in zip(weights, self._kept_in_float32, strict=True)
        ]

    def _choose(self, current: Pass) -> Callable[[Pass], Outputs]:
        call, holds = current.call, self.probe.holds
        length = max(map(len, current.sequences))
        image_text = next((_text(each) for each in current.sequences if each.images), None)
        if image_text and not self._has_seen_images:
            self.probe.require_causal_with_images(image_text)
            self._has_seen_images = True
        if call.is_generating:
            # Once a step has missed the paged cache, that cache lacks its keys.
            self._is_paged = (
                self._is_paged
                and not image_text
                and self.has_paged_cache
                and holds(probe.PACKING, length)
                and holds(probe.PAGED_CACHE, length)
            )
            if self._is_paged:
                return self._packed
            pads = holds(probe.PADDED_CACHE, length)
            if (pads or holds(probe.OWN_CACHE, length)) and (
                not image_text or holds(probe.IMAGE_CACHE, 1, image_text)
            ):
                return partial(self._cached, pads=pads)
        if image_text or (self.has_own_loss and call.needs_own_loss):
            shares_features = bool(image_text) and holds(probe.IMAGE_FEATURES, 1, image_text)
            return partial(self._in_rows, pads=False, shares_features=shares_features)
        if not call.is_generating and holds(probe.PACKING, length):
            return self._packed
        return partial(self._in_rows, pads=len(current.sequences) > 1 and holds(probe.PADDING, length))

    def _packed(self, current: Pass) -> Outputs:
        call, forward = current.call, self.forward_pass
        attention = operators.PackedAttention(call).overrides(forward.module)
        current.overrides += attention
        rows = [] if call.is_generating else [sequence.rows for sequence in current.sequences]
        if call.dropout_keys is not None:
            current.keys, current.lengths = call.dropout_keys[None], torch.empty_like(call.tokens[None])
            for row in rows:
                current.lengths[0, row[0] : row[-1] + 1] = len(row)
        with overriding(attention):
            result = forward(
                call.tokens[None], position_ids=call.positions[None], router_logits=call.needs_router_logits
            )
        outputs = Outputs(result.state[0] if call.output_rows is None else result.state[0, call.output_rows])
        if result.router_logits is not None:
            outputs.router_logits = result.router_logits[
                :, forward.tensor([at for row in rows for at in row])
            ]
        return outputs

    def _cached(self, current: Pass, *, pads: bool) -> Outputs:
        texts = list(map(_text, current.sequences))
        if current.call.is_decoding:
            return Outputs(self._cache.decode(texts, pads=pads, refresh_at=self.probe.rope_threshold))
        return Outputs(self._cache.prefill(texts, pads=pads))

    def _in_rows(self, current: Pass, *, pads: bool, shares_features: bool = False) -> Outputs:
        call, forward, sequences = current.call, self.forward_pass, current.sequences
        states: dict[int, torch.Tensor] = {}
        routed: dict[int, torch.Tensor] = {}
        own_losses: list[torch.Tensor] = []
        features: dict[Any, Any] = {}
        for indices in _similar_lengths(sequences) if pads else ([at] for at in range(len(sequences))):
            members = [sequences[at] for at in indices]
            first = members[0]
            if call.dropout_keys is not None:
                rows = [each.rows + [0] * (len(first) - len(each)) for each in members]
                current.keys = call.dropout_keys[forward.tensor(rows)]
                current.lengths = forward.tensor([[len(each)] for each in members])
            labels = self._labels(first) if self.has_own_loss and call.needs_own_loss else None
            with forward.sharing_image_features(features, first.images) if shares_features else nullcontext():
                result = forward.rows(
                    [each.tokens for each in members],
                    first.images,
                    router_logits=call.needs_router_logits,
                    labels=labels,
                )
            for row, (at, sequence) in enumerate(zip(indices, members, strict=True)):
                states[at] = forward.outputs_of(result.state[row], sequence.outputs)
                if result.router_logits is not None:
                    routed[at] = result.router_logits[:, row * len(first) :][:, : len(sequence)]
            if labels is not None:
                own_losses.append(self._own_loss(result.output, states[indices[0]], first))
        return Outputs(
            torch.cat([states[at] for at in sorted(states)]),
            torch.cat([routed[at] for at in sorted(routed)], 1) if routed else None,
            torch.stack(own_losses).sum() if own_losses else None,
        )

    def _labels(self, sequence: _engine.HostSequence) -> torch.Tensor | None:
        trained = {position + 1 for position in sequence.outputs}
        labels = [token if at in trained else IGNORED_LABEL for at, token in enumerate(sequence.tokens)]
        return self.forward_pass.tensor([labels]) if trained else None

    def _own_loss(self, output: Any, logits: torch.Tensor, sequence: _engine.HostSequence) -> torch.Tensor:
        """The engine computes the cross-entropy and the balance loss itself, so they are taken out."""
        forward, tokens = self.forward_pass, sequence.tokens
        targets = forward.tensor([tokens[position + 1] for position in sequence.outputs])
        loss: torch.Tensor = output["loss"] - torch.nn.functional.cross_entropy(logits.float(), targets)
        if output.get("router_logits") and torch.is_tensor(output.get("aux_loss")):
            loss = loss - forward.config.router_aux_loss_coef * output["aux_loss"]
        return loss * len(targets)

    def _notice_failures(self) -> None:
        for shortcut, why in self.probe.failures.items():
            if shortcut not in self._noticed:
                self._noticed.add(shortcut)
                notice(f"{type(self.forward_pass.base).__name__} runs without {shortcut}, because {why}")


def _text(sequence: _engine.HostSequence) -> Text:
    return sequence.images, tuple(sequence.tokens)


def _similar_lengths(sequences: Sequence[_engine.HostSequence]) -> list[list[int]]:
    """Groups the sequences' indices. Each group starts with its longest."""
    groups: list[list[int]] = []
    for at in sorted(range(len(sequences)), key=lambda at: -len(sequences[at])):
        if not groups or len(sequences[at]) < _MIN_PADDED_SHARE * len(sequences[groups[-1][0]]):
            groups.append([])
        groups[-1].append(at)
    return groups


def _drop(current: Pass, site: int, rate: float, values: torch.Tensor) -> torch.Tensor:
    assert current.keys is not None
    return operators.dropout(current.call, current.keys, site, rate, values)


def _recomputed(current: Pass, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    keys = current.keys

    def run(*given: Any) -> Any:
        current.keys = keys
        return forward(*given, **keywords)

    return checkpoint(run, *arguments, use_reentrant=False)


def _add_noise(current: Pass, alpha: float, _module: Any, _inputs: Any, embedded: torch.Tensor) -> Any:
    """NEFTune: uniform noise within ±alpha / sqrt(length · width), where length is its sequence's."""
    keys, lengths, width = current.keys, current.lengths, embedded.shape[-1]
    if keys is None or lengths is None or embedded.shape[:2] != keys.shape:
        return None
    uniform = _engine.keyed_uniform(keys.flatten(), width).view(embedded.shape)
    return embedded + ((2 * uniform - 1) * alpha / math.sqrt(width) / lengths.sqrt()[..., None]).to(
        embedded.dtype
    )
