"""Small click data, and comparisons of tables, for the tests of sparse tables."""

import json
import os

import pytest
import torch

from burnish import _sparse

OPTIMIZERS = ["sgd", "adagrad", "std_adagrad", "adam", "shared_adam", "rowwise_adagrad"]

needs_disk = pytest.mark.skipif(
    not _sparse.has_disk_tier() and "BURNISH_REQUIRE_DISK_TIER" not in os.environ,
    reason="this build has no RocksDB",
)


def skewed(shape, generator, most=3000):
    """Keys all over 64 bits, of which a few come often."""
    return (most ** torch.rand(shape, generator=generator)).long() * -0x61C8864680B583EB


def ragged_batches(count, slots, seed=0, examples=40):
    """Each is keys, offsets and clicks."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        lengths = torch.randint(4, (slots * examples,), generator=generator)
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        yield (
            skewed([int(offsets[-1])], generator),
            offsets,
            torch.randint(2, (examples,), generator=generator),
        )


def step(table, keys, offsets=None, clicks=None):
    """The gradient depends on the rows, so a stale one would show."""
    pooled = table(keys, offsets, clicks)
    (pooled * 30 - 1).sin().sum().backward()
    return pooled.detach()


def contents(table):
    return [table.rows(slot) for slot in range(len(table.widths))]


def stored_rows(table):
    """Each row's bytes in a checkpoint, optimizer state and all, read as docs/sparse.md describes."""
    state = table.get_extra_state()
    saved, data, rows, at = json.loads(state["description"]), state["rows"].numpy().tobytes(), set(), 0

    def words(weights):
        sizes = {"sgd": 0, "std_adagrad": weights, "adam": 2 * weights + 2, "shared_adam": 4}
        return weights and weights + sizes.get(saved["sparse_optimizer"], 1)

    while at < len(data):
        width, flags = saved["widths"][int.from_bytes(data[at + 24 : at + 26], "little")], data[at + 27]
        size = 28 if flags & 16 else 28 + 4 * (words(int(saved["first_order"])) + (flags & 1) * words(width))
        rows.add(data[at : at + size])
        at += size
    return rows


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def rows(count=600, seed=0):
    """Columns in which a click is likelier for even users and for the tag `b`."""
    generator = torch.Generator().manual_seed(seed)
    users = (60 ** torch.rand(count, generator=generator)).long()
    items = torch.randint(200, (count,), generator=generator)
    tags = torch.rand(count, 3, generator=generator) < 0.4
    prices = torch.randint(-20, 500, (count,), generator=generator) / 4
    chance = torch.sigmoid(3 * (users % 2 == 0) + 2 * tags[:, 1] - 2.2)
    return {
        "label": (torch.rand(count, generator=generator) < chance).long().tolist(),
        "user": users.tolist(),
        "item": [f"item {item}" for item in items.tolist()],
        "tags": ["|".join(tag for tag, has in zip("abc", row, strict=True) if has) for row in tags.tolist()],
        "price": prices.tolist(),
    }


COLUMNS = {"list_columns": ["tags"], "numeric_columns": ["price"]}


def as_csv(columns, separator=","):
    lines = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


def trained_state(trainer):
    return {
        "dense": {name: value.clone() for name, value in trainer.parameters().items()},
        "rows": contents(trainer.table),
    }
