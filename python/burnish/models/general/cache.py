"""Decodes with a module's own cache, for the models that cannot use the engine's paged one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from burnish.models.general.forward import Forward
from burnish.models.general.overrides import overriding

# A sequence's images and tokens.
Text: TypeAlias = tuple[int, tuple[int, ...]]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Qwen-VL keeps the offsets of its rows' positions in the model, and not in the cache.
_MODULE_STATE = "rope_deltas"
_MAX_PREFILL_TOKENS = 16384


@dataclass(eq=False)
class CachedBatch:
    """Rows that share one of the module's cache objects. They are padded at their starts."""

    texts: list[Text]
    mask: torch.Tensor
    cache: dict[str, Any] = field(default_factory=dict)
    module_state: list[Any] = field(default_factory=list)


class ModuleCache:
    """Finds a sequence's cache by its tokens. So the samples of a prompt share its prefill, and a sequence
    that is no longer asked for leaves its batch."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._batches: list[CachedBatch] = []
        self._stateful = [vars(each) for each in forward.module.modules() if _MODULE_STATE in vars(each)]

    def prefill(self, texts: Sequence[Text], *, pads: bool) -> torch.Tensor:
        """Returns the state at each text's last token. Unless `pads`, a batch has rows of one length."""
        states: dict[Text, torch.Tensor] = {}
        for group in _groups(texts, pads=pads):
            length = max(len(tokens) for _, tokens in group)
            mask = self._forward.tensor([[0] * (length - len(ids)) + [1] * len(ids) for _, ids in group])
            rows = [ids[:1] * (length - len(ids)) + ids for _, ids in group]
            self._batches.append(batch := CachedBatch(group, mask, module_state=[None] * len(self._stateful)))
            states.update(zip(group, self._run(batch, rows, group[0][0]), strict=True))
        return torch.stack([states[text] for text in texts])

    def decode(self, texts: Sequence[Text], *, pads: bool, refresh_at: int = 0) -> torch.Tensor:
        """Like `prefill`, but continues the texts of the last calls, and forgets all others.

        A text is computed afresh as it grows past `refresh_at` tokens, where LongRoPE changes all its keys.
        """
        places = {text: (batch, row) for batch in self._batches for row, text in enumerate(batch.texts)}
        children: dict[CachedBatch, dict[Text, int]] = defaultdict(dict)
        for images, tokens in texts:
            if len(tokens) != refresh_at + 1 and (place := places.get((images, tokens[:-1]))):
                children[place[0]][images, tokens] = place[1]
        self._batches = list(children)
        states: dict[Text, torch.Tensor] = {}
        for batch, parents in children.items():
            self._select(batch, list(parents.values()))
            batch.texts, batch.mask = list(parents), torch.nn.functional.pad(batch.mask, (0, 1), value=1)
            rows = [[self._as_input(text)] for text in parents]
            states.update(zip(parents, self._run(batch, rows), strict=True))
        if new := [text for text in texts if text not in states]:
            states.update(zip(new, self.prefill(new, pads=pads), strict=True))
        return torch.stack([states[text] for text in texts])

    def _as_input(self, text: Text) -> int:
        images, tokens = text
        return (
            int(self._forward.images.as_text(tokens[-1], self._forward.base.config)) if images else tokens[-1]
        )

    def _select(self, batch: CachedBatch, rows: list[int]) -> None:
        if rows == list(range(len(batch.texts))):
            return
        indices = self._forward.tensor(rows)
        for cache in batch.cache.values():
            cache.reorder_cache(indices)
        batch.mask = batch.mask[indices]
        batch.module_state = [None if each is None else each[indices] for each in batch.module_state]

    def _run(self, batch: CachedBatch, rows: Sequence[Sequence[int]], images: int = 0) -> torch.Tensor:
        inputs = batch.cache | {"use_cache": True, "attention_mask": None if batch.cache else batch.mask}
        if any(len(tokens) < batch.mask.shape[1] for _, tokens in batch.texts):
            positions = (batch.mask.cumsum(1) - 1).clamp(min=0)[:, -len(rows[0]) :]
            inputs |= {"attention_mask": batch.mask, "position_ids": positions}
        pairs = zip(self._stateful, batch.module_state, strict=True)
        with overriding([(owner, _MODULE_STATE, value) for owner, value in pairs]):
            result = self._forward.rows(rows, images, **inputs)
            batch.module_state = [owner[_MODULE_STATE] for owner in self._stateful]
        batch.cache = {name: value for name, value in result.output.items() if name in _CACHE_NAMES}
        if not batch.cache:
            raise NotImplementedError("it returns no cache")
        return result.state[:, -1].clone()


def _groups(texts: Sequence[Text], *, pads: bool) -> Iterator[list[Text]]:
    alike: dict[object, list[Text]] = defaultdict(list)
    for text in dict.fromkeys(texts):
        alike[text if text[0] else pads or -len(text[1])].append(text)
    for group in alike.values():
        rows = max(_MAX_PREFILL_TOKENS // max(len(tokens) for _, tokens in group), 1)
        yield from (group[first : first + rows] for first in range(0, len(group), rows))
