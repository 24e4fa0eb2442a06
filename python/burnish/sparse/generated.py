"""Synthetic click data, for trying things out without a dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_KEYS = {"user": 100_000, "item": 20_000, "shop": 2_000, "query": 50_000, "city": 300, "hour": 24}
_BLOCK = 20_000
_LATENT_DIM = 4


def zipf_ranks(random: np.random.Generator, keys: int, count: int) -> NDArray[Any]:
    """Draws numbers below `keys` from a Zipf distribution with exponent 1.05."""
    shares = np.cumsum(np.arange(1, keys + 1) ** -1.05)
    return np.asarray(np.searchsorted(shares, random.random(count) * shares[-1]))


def generated_clicks(examples: int, seed: int) -> Iterator[pa.RecordBatch]:
    """Yields clicks from a model with a bias for each key and user-item factors, the same for every seed."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    names = {column: world.integers(2**64, size=keys, dtype=np.uint64) for column, keys in _KEYS.items()}
    biases = {column: world.normal(0, 0.6, keys) for column, keys in _KEYS.items()}
    users, items = (world.normal(0, 0.8, (_KEYS[column], _LATENT_DIM)) for column in ("user", "item"))
    for first in range(0, examples, _BLOCK):
        count = min(_BLOCK, examples - first)
        ranks = {column: zipf_ranks(random, keys, count) for column, keys in _KEYS.items()}
        logits = (users[ranks["user"]] * items[ranks["item"]]).sum(1) - 1
        logits += sum(biases[column][ranks[column]] for column in _KEYS)
        clicked = random.logistic(size=count) < logits
        yield pa.record_batch({"label": clicked} | {column: names[column][ranks[column]] for column in _KEYS})
