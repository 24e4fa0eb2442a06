"""Initialises torch.distributed, hands its process groups to the engine, and runs collectives."""

import atexit
import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from burnish import _engine
from burnish.errors import BurnishError
from burnish.ranks.launch import Launch, cores_per_rank, current_launch, rendezvous_address

T = TypeVar("T")


class Ranks:
    """The processes of a run. Every rank must make the same calls in the same order.

    `operation` names a call in error messages, where it follows the word "while".
    """

    def __init__(self, launch: Launch, *, on_gpus: bool, timeout: float) -> None:
        self.launch, self.on_gpus = launch, on_gpus
        self._timeout = timedelta(seconds=timeout)
        self._groups: dict[str, str] = {}
        self.world = _engine.World()
        if launch.size > 1:
            control_group: Any = dist.new_group(timeout=self._timeout, backend="gloo")
            world_group = self.open_group([range(launch.size)])
            self.world = _engine.World(world_group, control_group.group_name, launch.local_size, timeout)

    @property
    def is_main_process(self) -> bool:
        return self.launch.rank == 0

    def open_group(self, partition: Sequence[Sequence[int]]) -> str:
        """Creates a process group for each list of ranks.

        Returns the name of this rank's, or "" if it has none.
        """
        key = json.dumps([list(members) for members in partition])
        if key not in self._groups:
            self._groups[key] = ""
            backend = "cpu:gloo,cuda:nccl" if self.on_gpus else "gloo"
            for members in (members for members in partition if len(members) > 1):
                group: Any = dist.new_group(list(members), timeout=self._timeout, backend=backend)
                if self.launch.rank in members:
                    self._groups[key] = group.group_name
        return self._groups[key]

    def run_on_all(self, operation: str, work: Callable[[], T]) -> T:
        """Runs `work` on every rank and waits for all. If it raises on any rank, this raises on all."""
        if self.launch.size == 1:
            return work()
        results: list[T] = []
        self.world.run_synchronized(operation, lambda: results.append(work()))
        return results[0]

    def barrier(self, operation: str) -> None:
        self.run_on_all(operation, lambda: None)

    def run_on_main(self, operation: str, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0. All ranks get its result, which must be a JSON value, or its error."""
        result = self.run_on_all(operation, lambda: work() if self.is_main_process else None)
        return self.all_gather(result, operation)[0]

    def all_gather(self, value: Any, operation: str) -> list[Any]:
        """Returns every rank's JSON value, in rank order."""
        if self.launch.size == 1:
            return [value]
        return [json.loads(text) for text in self.world.gather(json.dumps(value, default=str), operation)]

    def require_same(self, values: Mapping[str, Any]) -> None:
        if self.launch.size > 1:
            self.world.require_same(json.dumps(values, default=str))

    def broadcast_from_main(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Overwrites the tensors that differ from rank 0's, such as a randomly initialised head."""
        if self.launch.size == 1:
            return
        operation = "comparing the ranks' models"
        self.require_same({name: list(tensor.shape) for name, tensor in tensors.items()})
        sums = {
            name: repr((tensor.sum(dtype=torch.float32).item(), tensor.float().norm().item()))
            for name, tensor in tensors.items()
        }
        first, *others = self.all_gather(sums, operation)
        for name in (name for name in first if any(other[name] != first[name] for other in others)):
            values = tensors[name].cpu().contiguous()
            self.world.broadcast(values, operation)
            tensors[name].copy_(values)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """If the block raises on this rank only, tells the others so that they stop instead of hanging."""
        try:
            yield
        except Exception as error:
            self.world.report_failure(f"{type(error).__name__}: {error}")
            raise


def single_process() -> Ranks:
    """Returns a `Ranks` for this process alone, whatever the launch."""
    return Ranks(Launch(), on_gpus=False, timeout=0)


def init_distributed(*, use_cpu: bool, timeout: float) -> Ranks:
    """Connects the ranks of this launch. Each takes its own GPU, or its share of the machine's cores."""
    launch = current_launch()
    return _init_distributed(launch, launch.size > 1 and not use_cpu and torch.cuda.is_available(), timeout)


@functools.cache
def _init_distributed(launch: Launch, on_gpus: bool, timeout: float) -> Ranks:
    if launch.size == 1:
        return single_process()
    if on_gpus:
        # A launcher may show each rank only its own GPU.
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
        # Sharding and pipelines use several communicators on one GPU.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_per_rank(launch.local_size)))
    try:
        if not dist.is_initialized():
            _connect(launch, on_gpus, timedelta(seconds=timeout))
        ranks = Ranks(launch, on_gpus=on_gpus, timeout=timeout)
    except (RuntimeError, TimeoutError) as error:
        place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise BurnishError(
            f"Rank {launch.rank} could not connect to all {launch.size} ranks at {place} within ddp_timeout "
            f"({str(error).splitlines()[0]}). Check that each has started and can reach that address, and "
            "that no other run uses that MASTER_PORT."
        ) from error
    atexit.register(_destroy_process_group, ranks)
    return ranks


def _connect(launch: Launch, on_gpus: bool, timeout: timedelta) -> None:
    os.environ.update(rendezvous_address(launch, os.environ))
    store, *_ = next(rendezvous("env://", launch.rank, launch.size, timeout=timeout))
    store = PrefixStore(_attempt_id(store, launch, timeout), store)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    # From torch 2.15, NCCL connects at once, and guesses the GPU from LOCAL_RANK, which only torchrun sets.
    binds_gpu = on_gpus and torch.__version__ >= "2.15"
    device = torch.device("cuda", torch.cuda.current_device()) if binds_gpu else None
    dist.init_process_group(
        backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout, device_id=device
    )


def _attempt_id(store: Store, launch: Launch, timeout: timedelta) -> str:
    """Agrees on a store prefix for this attempt, since torchrun's store keeps earlier attempts' keys."""
    own = uuid.uuid4().hex
    if launch.rank > 0:
        store.set(f"burnish/hello/{launch.rank}", own)
        name: str = store.get(f"burnish/welcome/{own}").decode()
        store.set(f"{name}/{launch.rank}", "")
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := [rank for rank in range(1, launch.size) if not store.check([f"{own}/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not connect")
        for request_key in (f"burnish/hello/{rank}" for rank in missing):
            if store.check([request_key]):
                store.set(f"burnish/welcome/{store.get(request_key).decode()}", own)
        time.sleep(0.01)
    return own


def _destroy_process_group(ranks: Ranks) -> None:
    if dist.is_initialized() and not ranks.world.has_failed:
        dist.destroy_process_group()
