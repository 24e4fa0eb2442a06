"""The stages that compare each kernel with its plain definition. They do not import transformers."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from burnish import SparseTable, _engine
from burnish.check.worker import Check, Job, Result

SPARSE_OPTIMIZERS = ("sgd", "adagrad", "std_adagrad", "adam", "shared_adam", "rowwise_adagrad")
SPARSE_TOLERANCE = 1e-4
_SPARSE_WIDTHS = [16, 5, 33]


def relative_error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The norm of the difference, divided by the norm of `expected`."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    ours, theirs = (torch.cat([one.cpu().double().flatten() for one in side]) for side in (found, expected))
    return float((ours - theirs).norm() / theirs.norm())


def operators(job: Job) -> Iterator[Check]:
    def compare(name: str) -> list[Result]:
        return [Result.measured(*row) for row in _engine.check_operator(name, job.device)]

    for name in _engine.operator_names():
        yield Check(name, compare if _has_kernels(job) else _skip)


def sparse_tables(job: Job) -> Iterator[Check]:
    def compare(options: dict[str, Any], name: str) -> Result:
        expected = train_table("cpu", use_fused_kernels=False, **options)
        return Result.measured(
            name, relative_error(train_table(job.device, **options), expected), SPARSE_TOLERANCE
        )

    cases: dict[str, dict[str, Any]] = {name: {"sparse_optimizer": name} for name in SPARSE_OPTIMIZERS}
    cases["mean pooling"] = {"pooling": "mean"}
    for name, options in cases.items():
        yield Check(name, partial(compare, options) if _has_kernels(job) else _skip)


def train_table(device: str, **options: Any) -> list[torch.Tensor]:
    """Returns each step's pooled vectors, which depend on the updates before it.

    Bags have 0 to 3 keys, and the most frequent keys occur often enough for CUDA to sum them in pieces.
    """
    table = SparseTable(_SPARSE_WIDTHS, first_order=True, device=device, **options)
    generator, examples, outputs = torch.Generator().manual_seed(0), 200, []
    for _ in range(3):
        lengths = torch.randint(4, (len(_SPARSE_WIDTHS) * examples,), generator=generator)
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        keys = (12 ** torch.rand(int(offsets[-1]), generator=generator)).long() * 0x1234_5678_9ABC_DEF
        pooled = table(keys, offsets)
        (pooled - 1).square().mean().backward()
        outputs.append(pooled.detach())
    return outputs


def _has_kernels(job: Job) -> bool:
    return job.has_kernels and not job.device.startswith("mps")


def _skip(name: str) -> Result:
    return Result(name, "skipped", note="this build has no kernels for this device")
