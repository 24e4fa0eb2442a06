"""The sparse table as a `torch.nn.Module`."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, TypeVar

import torch

from burnish import _engine, _sparse
from burnish.configs.ctr import TableConfig
from burnish.configs.values import conform
from burnish.errors import BurnishError
from burnish.ranks.collectives import init_distributed

T = TypeVar("T")
Folder = str | os.PathLike[str]
_TIMEOUT_SECONDS = 1800


class PreparedKeys(NamedTuple):
    """A batch's keys after `SparseTable.prefetch`, which `forward` takes in place of the tensor."""

    request: _sparse.LookupRequest
    table: _sparse.Table
    device: torch.device


class SparseTable(torch.nn.Module):
    """Embedding bags under 64-bit keys, with no vocabulary. The backward pass updates the rows.

    `widths` has the embedding size of each slot. `options` are those of `TableConfig`. Under torchrun the
    rows are `sharded` among the ranks, which must all make the same calls, and gradients are averaged as in
    DDP.
    """

    def __init__(
        self,
        widths: int | Sequence[int],
        *,
        first_order: bool = False,
        device: torch.device | str | None = None,
        sharded: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        try:
            shape = {"widths": conform(widths, list[int]), "first_order": bool(first_order)}
        except ValueError as error:
            raise BurnishError(f"widths {error}.") from None
        settings = TableConfig(**options).engine_options() | shape
        world = _engine.World()
        if sharded:
            ranks = init_distributed(use_cpu=str(device) == "cpu", timeout=_TIMEOUT_SECONDS)
            ranks.require_same({name: settings[name] for name in settings if name != "disk_path"})
            world = ranks.world
        self._attach(_sparse.Table(json.dumps(settings), str(device or _engine.best_device()), world))

    @classmethod
    def from_engine(cls, engine: _sparse.Table) -> Self:
        """Wraps a table that a trainer owns."""
        table = cls.__new__(cls)
        torch.nn.Module.__init__(table)
        table._attach(engine)
        return table

    def _attach(self, engine: _sparse.Table) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self._options = json.loads(engine.options)
        self.widths: list[int] = self._options["widths"]
        self.first_order: bool = self._options["first_order"]
        self.columns = engine.columns
        # Autograd calls `backward` only if an input needs a gradient. This is not a Parameter, so DDP and
        # optimizers ignore it.
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)

    def forward(
        self,
        keys: torch.Tensor | PreparedKeys,
        offsets: torch.Tensor | None = None,
        clicks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the slots' pooled vectors, concatenated as [examples, columns] on the keys' device.

        `keys` is [examples, slots] or [examples, slots, bag], and a table with one slot may omit that
        dimension. With `offsets` [slots * examples + 1], `keys` is flat and ordered by slot. `clicks`
        [examples] updates the rows' scores. After `eval()`, an unknown key reads as zeros and nothing
        changes.
        """
        batch = keys if isinstance(keys, PreparedKeys) else self._prepare([(keys, offsets)])[0]
        if batch.table is not self._engine:
            raise BurnishError("These keys were prefetched by another table.")
        if clicks is not None and clicks.numel() != batch.request.examples:
            raise BurnishError(f"There are {batch.request.examples} examples, but {clicks.numel()} clicks.")
        if self.training and self._anchor.requires_grad:
            pooled: torch.Tensor = _Lookup.apply(self._anchor, self, batch.request, clicks)
        else:
            with self._locked_engine() as engine:
                pooled = engine.look_up(batch.request, training=False)
        return pooled.to(batch.device)

    def prefetch(self, batches: Iterable[T], keys_of: Callable[[T], Any]) -> Iterator[tuple[T, PreparedKeys]]:
        """Yields each batch with its keys, fetching the rows for the next `pass_steps` batches in advance.

        `keys_of` returns a batch's keys, or a pair of keys and offsets.
        """
        source = iter(batches)

        def read_pass() -> list[tuple[T, PreparedKeys]]:
            taken = list(islice(source, self._options["pass_steps"]))
            found = [keys_of(batch) for batch in taken]
            prepared = self._prepare([(one, None) if isinstance(one, torch.Tensor) else one for one in found])
            if self.training:
                with self._locked_engine() as engine:
                    engine.enqueue([one.request for one in prepared])
            return list(zip(taken, prepared, strict=True))

        try:
            present = read_pass()
            while present:
                upcoming = read_pass()
                yield from present
                present = upcoming
        finally:
            with self._locked_engine() as engine:
                engine.clear_queue()

    def rows(self, slot: int = 0) -> dict[str, torch.Tensor]:
        """Returns a slot's sorted `keys` on this rank, with `values`, `shows`, `clicks` and `admitted`."""
        with self._locked_engine() as engine:
            return engine.rows(slot)

    def assign(self, keys: torch.Tensor, values: torch.Tensor, slot: int = 0) -> None:
        """Sets the `values` [keys, width] of some rows, creating them if need be."""
        with self._locked_engine() as engine:
            engine.assign(slot, _as_int64(keys), values)

    def shrink(self) -> int:
        """Ends a day: decays shows and clicks, and deletes cold rows. Returns how many it deleted."""
        with self._locked_engine() as engine:
            return engine.shrink()

    def statistics(self) -> dict[str, float]:
        """Returns the rows and hit rates of each tier, over all ranks."""
        with self._locked_engine() as engine:
            return engine.report()

    def save(self, folder: Folder) -> None:
        """Saves every row of every rank, with its optimizer state."""
        with self._locked_engine() as engine:
            engine.save(Path(folder).expanduser())

    def export(self, folder: Folder, kind: Literal["base", "delta", "cache"] = "base") -> int:
        """Exports the rows worth serving, those changed since the last export, or the hottest.

        Returns how many.
        """
        with self._locked_engine() as engine:
            return engine.export(kind, Path(folder).expanduser())

    def load(self, *folders: Folder) -> None:
        """Replaces the rows with what `save` or `export` wrote. A delta is applied on top of its parent."""
        with self._locked_engine() as engine:
            for folder in folders:
                engine.load(Path(folder).expanduser())

    def get_extra_state(self) -> dict[str, Any]:
        with self._locked_engine() as engine:
            return dict(zip(("description", "rows"), engine.dump(), strict=True))

    def set_extra_state(self, state: dict[str, Any]) -> None:
        with self._locked_engine() as engine:
            engine.restore(state["description"], state["rows"])

    def __getstate__(self) -> NoReturn:
        raise BurnishError("A SparseTable cannot be copied or pickled. Use its state_dict, or save and load.")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._anchor.requires_grad_(requires_grad)
        return self

    def extra_repr(self) -> str:
        return f"widths={self.widths}, sparse_optimizer={self._options['sparse_optimizer']!r}"

    @contextmanager
    def _locked_engine(self) -> Iterator[_sparse.Table]:
        with self._lock:
            yield self._engine

    def _prepare(self, batches: Sequence[tuple[torch.Tensor, torch.Tensor | None]]) -> list[PreparedKeys]:
        with self._locked_engine() as engine:
            requests = [engine.prepare(*_flatten(*batch, len(self.widths))) for batch in batches]
            engine.route(requests)
        return [
            PreparedKeys(one, engine, batch[0].device) for one, batch in zip(requests, batches, strict=True)
        ]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, anchor: torch.Tensor, table: SparseTable, request: _sparse.LookupRequest, clicks: Any
    ) -> torch.Tensor:
        context.step = table, request, None if clicks is None else clicks.detach().clone()
        with table._locked_engine() as engine:
            return engine.look_up(request, training=True)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        table, request, clicks = context.step
        with table._locked_engine() as engine:
            engine.backward_and_update(request, gradients[0].detach(), clicks, 1 / engine.ranks)
        return None, None, None, None


def _as_int64(keys: torch.Tensor) -> torch.Tensor:
    if not isinstance(keys, torch.Tensor) or keys.is_floating_point() or keys.is_complex():
        raise BurnishError(
            f"Keys must be a tensor of whole numbers, but are {getattr(keys, 'dtype', type(keys))}."
        )
    return keys.view(torch.int64) if keys.dtype == torch.uint64 else keys.long()


def _flatten(
    keys: torch.Tensor, offsets: torch.Tensor | None, slots: int
) -> tuple[int, torch.Tensor, torch.Tensor | None]:
    """Returns the number of examples, and their keys and offsets ordered by slot."""
    keys = _as_int64(keys)
    if offsets is not None:
        return max(offsets.numel() - 1, 0) // slots, keys, offsets
    bags = keys.unsqueeze(1) if slots == 1 and keys.dim() in (1, 2) else keys
    if bags.dim() not in (2, 3) or bags.shape[1] != slots:
        raise BurnishError(
            f"Keys must be [examples, {slots}] or [examples, {slots}, bag], or flat with offsets, "
            f"but are {list(keys.shape)}."
        )
    if bags.dim() == 3:
        offsets = torch.arange(slots * len(bags) + 1, device="cpu") * bags.shape[2]
    return len(bags), bags.transpose(0, 1).flatten(), offsets
