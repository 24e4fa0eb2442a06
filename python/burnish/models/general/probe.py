"""Compares each shortcut with the module's plain forward pass, in float32. One that disagrees is not used."""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from burnish import _engine
from burnish.errors import BurnishError
from burnish.models import patches
from burnish.models.general.cache import ModuleCache, Text
from burnish.models.general.forward import Forward
from burnish.models.general.operators import PackedAttention, is_plain_linear
from burnish.models.general.overrides import mode, overriding, seeded
from burnish.models.support import has_standard_attention

PACKING, PADDING = "packing", "padded rows"
PAGED_CACHE, PADDED_CACHE, OWN_CACHE = "the paged KV cache", "its own cache with padding", "its own cache"
IMAGE_FEATURES, IMAGE_CACHE = "shared image features", "its own cache with images"
SHORTEST_PROBE = 64
_TOLERANCE = 1e-4  # This is for each token's state, relative to its norm.
_DECODE_STEPS = 2
_ROOM_FOR_A_PROBE = 10


class InFloat32(TorchFunctionMode):
    """Widens 16-bit tensors as they are used, so that a large model needs no float32 copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__getitem__", "size", "dim", "data_ptr"):
            result = func(*args, **(kwargs or {}))
            return torch.float32 if result is torch.bfloat16 else result
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value


class Probe:
    """Answers whether a shortcut is exact for sequences of some length.

    It is tried at the next power of two, the first time that it is needed there. So a probe reaches past
    every window and RoPE threshold that the data reaches, and costs about as much as one sequence of it. The
    module must have its weights during each call.
    """

    def __init__(self, forward: Forward, context_length: int, *, use_fused_kernels: bool) -> None:
        self._forward, self._context_length = forward, context_length
        self._backend = str(forward.device), use_fused_kernels
        self._verdicts: dict[tuple[str, int], bool] = {}
        self._in_training_mode = False
        self.attention_shapes: list[tuple[int, int, int]] = []
        self.failures: dict[str, str] = {}  # For each shortcut that has failed, this is why.
        config = forward.config
        self.rope_threshold = _rope_threshold(config)
        special = {
            value
            for each in (config, forward.base.config)
            for key, value in vars(each).items()
            if re.search(r"_token_(id|index)$|_index$", key) and isinstance(value, int)
        }
        rows = min(config.vocab_size, len(forward.base.get_input_embeddings().weight))
        self._vocabulary = [token for token in range(min(rows, 4096)) if token not in special]

    def holds(self, shortcut: str, length: int = 1, image_text: Text | None = None) -> bool:
        """`image_text` is a real sequence, for the shortcuts that concern images."""
        length = self._probe_length(length)
        if any(
            held and tried >= length for (name, tried), held in self._verdicts.items() if name == shortcut
        ):
            return True
        if (shortcut, length) not in self._verdicts:
            self._verdicts[shortcut, length] = self._try(shortcut, length, image_text)
        return self._verdicts[shortcut, length]

    def require_causal(self) -> None:
        """Runs the module for the first time, and refuses one whose outputs depend on later tokens."""
        forward, name = self._forward, type(self._forward.base).__name__
        first, second = self._tokens(0, 12, 12)
        try:
            with self._probing(training=True):
                once, again = (forward.rows([first]).state for _ in range(2))
            self._in_training_mode = _agree(once, again)
            with self._probing():
                one, other = (forward.rows([row]).state[0, :6] for row in (first, first[:6] + second[6:]))
        except Exception as error:
            if isinstance(error, BurnishError | torch.OutOfMemoryError):
                raise
            raise BurnishError(
                f"{name} cannot be trained on token ids, because its own forward pass fails on them: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not forward.is_classifier and not _agree(one, other, 10 * _TOLERANCE):
            raise BurnishError(
                f"{name} is not a causal language model as it is configured: its logits depend on later "
                "tokens, or are random. Its config may have a switch for that, such as is_decoder or "
                "use_bidirectional_attention."
            )

    def require_causal_with_images(self, text: Text) -> None:
        images, tokens = text
        with self._probing():
            rows = ([*tokens, *tail] for tail in self._tokens(0, 2, 2))
            one, other = (self._forward.rows([row], images).state[0, : len(tokens)] for row in rows)
        if not _agree(one, other, 10 * _TOLERANCE):
            raise BurnishError(
                f"With images, the logits of {type(self._forward.base).__name__} depend on later tokens, so "
                "Burnish cannot train it on them."
            )

    def head(self) -> tuple[float, float] | None:
        """Returns the scale and the cap that follow the head, if the engine can apply all three."""
        forward = self._forward
        try:
            with self._probing():
                return self._score_head() if forward.is_classifier else self._language_head()
        except Exception as error:
            self.failures["the fused head"] = _describe(error)
            return None
        finally:
            forward.intercepts_head = False

    def has_own_loss(self) -> bool:
        """Whether the module's loss is more than the cross-entropy of its logits."""
        forward, [row] = self._forward, self._tokens(0, 12)
        try:
            with self._probing(training=True):
                result = forward.rows([row], labels=forward.tensor([row]))
            with self._probing(training=True):
                other = forward.rows([row], labels=forward.tensor([[row[0] + 1, *row[1:]]]))
            loss, other_loss = float(result.output["loss"]), float(other.output["loss"])
        except Exception:  # It has no loss of its own to honour.
            return False
        if _has_script_code(forward.base) or "_loss_function" in vars(forward.base):
            return True
        if loss != other_loss:  # The decoders of BART and its kind expect labels that are already shifted.
            return False
        usual = torch.nn.functional.cross_entropy(result.state[0, :-1], forward.tensor(row[1:]))
        return not math.isclose(loss, float(usual), rel_tol=1e-5)

    def router_shape(self) -> torch.Size | None:
        with self._probing():
            logits = self._forward.rows(self._tokens(0, 12), router_logits=True).router_logits
        return None if logits is None else logits.shape

    def sample(self) -> _engine.ModuleCall:
        return _engine.probe_call(*self._backend, self._tokens(0, self._probe_length(1)))

    def _probe_length(self, length: int) -> int:
        edges = (
            max(1 << (length - 1).bit_length(), SHORTEST_PROBE),
            self.rope_threshold,
            self._context_length,
        )
        return min(edge for edge in edges if edge >= max(length, _ROOM_FOR_A_PROBE))

    def _tokens(self, seed: int, *lengths: int) -> list[list[int]]:
        """Returns random sequences. Their first tokens ascend, so they are packed in this order."""
        draws = random.Random(seed)
        firsts = sorted(draws.sample(self._vocabulary, len(lengths)))
        pairs = zip(firsts, lengths, strict=True)
        return [[first, *draws.choices(self._vocabulary, k=length - 1)] for first, length in pairs]

    @contextmanager
    def _probing(self, *, training: bool | None = None) -> Iterator[None]:
        forward = self._forward
        training = self._in_training_mode if training is None else training
        with ExitStack() as stack:
            stack.enter_context(overriding(mode(forward.module, training=training)))
            for context in (torch.no_grad(), seeded(0, forward.device), _without_tf32(forward.device)):
                stack.enter_context(context)
            if any(parameter.dtype == torch.bfloat16 for parameter in forward.module.parameters()):
                stack.enter_context(InFloat32())
            yield

    def _try(self, shortcut: str, length: int, image_text: Text | None) -> bool:
        trials: dict[str, Callable[[int], bool]] = {
            PACKING: lambda seed: self._packing(seed, length),
            PADDING: lambda seed: self._padding(seed, length),
            PAGED_CACHE: lambda seed: self._paged_cache(seed, length),
            PADDED_CACHE: lambda seed: self._own_cache(self._texts(seed, length), pads=True),
            OWN_CACHE: lambda seed: self._own_cache(self._texts(seed, length), pads=False),
            IMAGE_FEATURES: lambda _: self._image_features(image_text),
            IMAGE_CACHE: lambda seed: self._own_cache(
                [*filter(None, [image_text]), *self._texts(seed, 16)], pads=False
            ),
        }
        is_for_training = shortcut in (PACKING, PADDING, IMAGE_FEATURES)
        # Rounding can make a router pick another expert, which other tokens are unlikely to repeat.
        has_experts = any("expert" in key for key in vars(self._forward.config))
        try:
            with self._probing(training=None if is_for_training else False):
                if any(map(trials[shortcut], range(2 if has_experts else 1))):
                    return True
            self.failures[shortcut] = f"it changes the result at {length} tokens"
        except Exception as error:  # A module may fail in any way on inputs that it was not written for.
            self.failures[shortcut] = _describe(error)
        return False

    def _plain(self, row: Sequence[int], images: int = 0) -> torch.Tensor:
        return self._forward.rows([row], images).state[0]

    def _packed(self, call: _engine.ModuleCall) -> torch.Tensor:
        attention = PackedAttention(call)
        with overriding(attention.overrides(self._forward.module)):
            state = self._forward(call.tokens[None], position_ids=call.positions[None]).state[0]
        if not attention.shapes:
            raise NotImplementedError("it does not use transformers' attention interface")
        self.attention_shapes = attention.shapes
        return state

    def _packing(self, seed: int, length: int) -> bool:
        """Packs a short sequence, one of NaNs, and a long one that shares its start with a fourth.

        A layer that mixes neighbours, however weakly, spreads the NaNs.
        """
        forward = self._forward
        if not has_standard_attention(forward.base.config):
            raise NotImplementedError("its attention function is its own")
        if _has_backward_hooks(forward.module):
            raise NotImplementedError("it has backward hooks")
        short, poisoned, long, tail = self._tokens(seed, 7, 3, length, 5)
        rows = [short, long, long[: min(20, length - 5)] + tail]
        call = _engine.probe_call(*self._backend, [poisoned, *rows])
        spoiled, *places = (forward.tensor(sequence.rows) for sequence in call.sequences)

        def poison(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            return output.index_fill(1, spoiled, math.nan)

        with forward.base.get_input_embeddings().register_forward_hook(poison):
            state = self._packed(call)
        return all(_agree(state[at], self._plain(row)) for at, row in zip(places, rows, strict=True))

    def _padding(self, seed: int, length: int) -> bool:
        # Among equal scores, what `topk` picks depends on the row's length. A probe may have no such tie.
        if any(re.fullmatch(r"index\w*_(topk|budget)", key) for key in vars(self._forward.config)):
            raise NotImplementedError("its attention picks its keys")
        rows = self._tokens(seed, length, min(length * 3 // 4, self.rope_threshold or length))
        states = self._forward.rows(rows).state
        return all(
            _agree(state[: len(row)], self._plain(row)) for state, row in zip(states, rows, strict=True)
        )

    def _paged_cache(self, seed: int, length: int) -> bool:
        rows = self._tokens(seed, 9, length)
        prefill, decode = _engine.probe_decoding(*self._backend, rows, self.attention_shapes)
        self._packed(prefill)
        return _agree(self._packed(decode), torch.stack([self._plain(row)[-1] for row in rows]))

    def _texts(self, seed: int, length: int) -> list[Text]:
        return [(0, tuple(row)) for row in self._tokens(seed, 7, length - _DECODE_STEPS)]

    def _own_cache(self, prompts: list[Text], *, pads: bool) -> bool:
        """Gives each prompt two samples, then drops the first sample, as generation does."""
        cache, tails = ModuleCache(self._forward), self._tokens(0, _DECODE_STEPS, _DECODE_STEPS)
        cache.prefill(prompts, pads=pads)
        for step in range(1, _DECODE_STEPS + 1):
            texts = [
                (images, (*ids, *tail[:step])) for (images, ids), tail in itertools.product(prompts, tails)
            ]
            states = cache.decode(texts := texts[step - 1 :], pads=pads)
        # The second sample of each prompt has gone through every kind of selection.
        return _agree(states[::2], torch.stack([self._plain(ids, images)[-1] for images, ids in texts[::2]]))

    def _image_features(self, text: Text | None) -> bool:
        assert text
        (images, tokens), features = text, dict[Any, Any]()
        states = []
        for _ in range(2):
            with self._forward.sharing_image_features(features, images):
                states.append(self._plain(tokens, images))
        return _agree(states[0], states[1])

    def _score_head(self) -> tuple[float, float]:
        forward, [row] = self._forward, self._tokens(0, 12)
        pooled = self._plain(row)
        forward.intercepts_head = True
        if not _agree(self._plain(row)[-1:], pooled):
            raise NotImplementedError("its score is not that of its last token")
        return 1.0, 0.0

    def _language_head(self) -> tuple[float, float]:
        """Replaces the head's output with known logits, from tiny to huge, to see what follows it."""
        forward, head, [row] = self._forward, self._forward.head, self._tokens(0, 8)
        if not is_plain_linear(head) or any(patches.module_hooks(head)) or _has_script_code(forward.base):
            raise NotImplementedError("its head or its forward pass has code of its own")
        sizes = torch.tensor([2.0**-20, 2.0**30, 0.1, 1, 10, 30, 100, 1000], device=forward.device)
        known = sizes[:, None] * torch.randn(len(row), len(head.weight), device=forward.device)
        known[:2] = sizes[:2, None]
        with head.register_forward_hook(
            lambda _module, _inputs, output: known[None].expand_as(output).clone()
        ):
            changed = self._plain(row)
        scale, largest = float(changed[0, 0] / sizes[0]), float(changed[1, 0])
        cap = largest if largest < scale * 2**29 else 0.0

        def transformed(logits: torch.Tensor) -> torch.Tensor:
            return cap * torch.tanh(logits * scale / cap) if cap else logits * scale

        logits = self._plain(row)
        forward.intercepts_head = True
        fused = transformed(torch.nn.functional.linear(self._plain(row), head.weight, head.bias))
        if not (torch.allclose(changed, transformed(known), rtol=1e-5, atol=0) and _agree(fused, logits)):
            raise NotImplementedError("it changes its logits by more than a scale and a cap")
        return scale, cap


def _agree(found: torch.Tensor, expected: torch.Tensor, tolerance: float = _TOLERANCE) -> bool:
    """A model may forbid a token with a logit of minus infinity. NaN never agrees."""
    if found.shape != expected.shape or not torch.equal(found.isneginf(), expected.isneginf()):
        return False
    found, expected = (each.masked_fill(expected < -1e30, 0) for each in (found, expected))
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _describe(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, NotImplementedError) else f"it raises {type(error).__name__}: {text}"


def _has_script_code(model: Any) -> bool:
    """Whether a script has its own code around the whole model, which may do anything to its outputs."""
    base = patches.library_class(model)
    is_remote = type(model).__module__.startswith("transformers_modules.")
    changed = (
        patches.instance_patches(model, base, ["forward"]),
        () if is_remote else patches.class_patches(type(model), base),
    )
    return any(itertools.chain(patches.module_hooks(model), *changed))


def _has_backward_hooks(module: torch.nn.Module) -> bool:
    """These would see a shared prefix's gradients already summed."""
    hooks = itertools.chain(patches.global_hooks(), *map(patches.module_hooks, module.modules()))
    return any("backward" in hook for hook in hooks)


def _rope_threshold(config: Any) -> int:
    """Returns the length past which LongRoPE changes its frequencies, or 0."""
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        int(rope.get("original_max_position_embeddings") or 0) if rope.get("rope_type") == "longrope" else 0
    )


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    backends: Any = torch.backends
    flags = [backends.cuda.matmul, backends.cudnn.conv] if device.type == "cuda" else []
    earlier = [each.fp32_precision for each in flags]
    try:
        for each in flags:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, value in zip(flags, earlier, strict=True):
            each.fp32_precision = value
