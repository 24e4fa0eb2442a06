"""Makes tensors on the stand-in's device hold real values.

Each ATen operator runs its real CUDA host code, whose kernels compute nothing. Its CPU version is then queued
on the same stream, over the same memory. As on a GPU, the queue does not keep that memory from being freed.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tests.cuda_runtime.runtime import OPERATORS, Callback, library
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
# These change no value.
_ONLY_METADATA = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("record_stream", "is_pinned", "_unsafe_view", "squeeze_", "unsqueeze_", "detach_"),
}


@contextmanager
def computing() -> Iterator[None]:
    torch.ops.load_library(str(OPERATORS))
    ctypes.CDLL(str(OPERATORS)).stand_in_set_out_of_memory_type(ctypes.py_object(torch.OutOfMemoryError))
    # operators/out_of_memory.cpp handles this key.
    key: Any = torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode")
    with torch._C._IncludeDispatchKeyGuard(key), _Values() as mode:
        yield
        torch.cuda.synchronize()
    mode.raise_failure()


class _Values(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._queued: dict[int, Callable[[], None]] = {}
        self._keys = itertools.count()
        self._callback = Callback(self._run_queued)
        self._failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps each call for its compiler, which takes seconds to import."""
        return False

    def raise_failure(self) -> None:
        """As on a GPU, an error in queued work is raised by some later call."""
        if self._failure:
            raise self._failure

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name.removeprefix("aten::")
        if not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        self.raise_failure()
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in _ONLY_METADATA:
            return func(*args, **kwargs)
        if _host_reads_values(func, name, args):
            return _run_now(func, args, kwargs)
        syncs = library().stand_in_thread_syncs()
        library().stand_in_mute(True)
        try:
            result = func(*args, **kwargs)
        finally:
            library().stand_in_mute(False)
        self._enqueue(_cpu_version(func, name, args, kwargs, result))
        if library().stand_in_thread_syncs() > syncs:
            torch.cuda.current_stream().synchronize()
        return result

    def _enqueue(self, work: Callable[[], None]) -> None:
        key = next(self._keys)
        self._queued[key] = work
        library().stand_in_enqueue(torch.cuda.current_stream().cuda_stream, self._callback, key)

    def _run_queued(self, key: int, is_in_graph: bool) -> None:
        work = self._queued[key] if is_in_graph else self._queued.pop(key)
        try:
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                work()
        except Exception as error:
            self._failure = self._failure or error


def _is_on_gpu(value: Any) -> bool:
    return value.is_cuda if isinstance(value, torch.Tensor) else getattr(value, "type", None) == "cuda"


def _on_host(value: Any) -> Any:
    """A CPU tensor over the memory of a CUDA or a pinned one, which it does not own."""
    if isinstance(value, torch.device):
        return CPU
    if not isinstance(value, torch.Tensor) or not (value.is_cuda or value.is_pinned()):
        return value
    if value.numel() == 0:
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype).set_(same, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(view, value.is_conj())
    return view


def _as_input(value: Any) -> Any:
    """CUDA has read pageable memory by the time a call returns."""
    on_host = _on_host(value)
    return value.clone() if isinstance(value, torch.Tensor) and on_host is value else on_host


def _host_reads_values(func: Any, name: str, args: Any) -> bool:
    """Whether the result is a number, or a shape inside the operator depends on values."""
    if name in ("index", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
    return bool(is_tagged) or name == "_unique"


def _run_now(func: Any, args: Any, kwargs: Any) -> Any:
    def on_gpu(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        copy = torch.empty_like(value, device="cuda")
        _on_host(copy).copy_(value)
        return copy

    torch.cuda.current_stream().synchronize()
    result = func(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    return args[0] if func._opname.endswith("_") else tree_map(on_gpu, result)


def _cpu_version(func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Callable[[], None]:
    inputs, options = tree_map(_as_input, (list(args), kwargs))
    if name == "copy_":
        inputs[0] = _on_host(args[0])
    if args and kwargs.get("out") is args[0]:
        options["out"] = inputs[0]
    if "device" in kwargs:
        # The default dtype may have changed by the time that the queue runs this.
        options["dtype"] = result.dtype
    if name == "_fused_rms_norm_backward":  # The CPU has no such operator.
        return _writing(result, lambda: decomposition_table[func](*inputs, **options))
    if name == "_softmax" and inputs[2]:  # Only CUDA's widens float16 by itself.
        return _writing(result, lambda: func(inputs[0].float(), inputs[1], False))
    if name == "log_sigmoid_backward":
        # Only the CPU's version reads the buffer, so CUDA's forward pass leaves it empty.
        return _writing(result, lambda: func(inputs[0], inputs[1], (-inputs[1].abs()).exp()))
    return _writing(None if func._schema.is_mutable else result, lambda: func(*inputs, **options))


def _writing(result: Any, compute: Callable[[], Any]) -> Callable[[], None]:
    outputs = [_on_host(leaf) for leaf in tree_leaves(result)]

    def work() -> None:
        for output, values in zip(outputs, tree_leaves(compute()), strict=False):
            if isinstance(output, torch.Tensor) and isinstance(values, torch.Tensor) and output.numel():
                assert (output.shape, output.dtype) == (values.shape, values.dtype)
                output.copy_(values)

    return work
