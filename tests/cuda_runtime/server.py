"""Runs functions under the stand-in.

A server process preloads it and imports the libraries once. Each function runs in a fork of that process, so
it gets a new device, and its crash affects no other function.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self, TypeVar

from tests.cuda_runtime.runtime import LIBRARY, ROOT, Gpu, configure, take_counts

T = TypeVar("T")

_LIBRARIES = ("peft", "burnish.trainers", "tests.cuda_runtime.values")
_TIMEOUT_SECONDS = 600


class Failed(Exception):
    """The function raised, as `TypeName: message` with its frames as a note, or its process died."""


class Server:
    def __enter__(self) -> Self:
        self._connection, theirs = multiprocessing.Pipe()
        self._scratch = tempfile.TemporaryDirectory()
        variables = {"LD_PRELOAD": str(LIBRARY), "TMPDIR": self._scratch.name, "OMP_NUM_THREADS": "1"}
        variables |= {
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "TOKENIZERS_PARALLELISM": "false",
        }
        environment = os.environ | variables
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # The tests hide real GPUs with it.
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
        with theirs:
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._process.wait()
        self._scratch.cleanup()

    def run(self, function: Callable[..., T], *arguments: Any, gpu: Gpu | None = None) -> T:
        """The function must be defined at the top level of a module, and must return no CUDA tensor."""
        return self.run_on_ranks(1, function, *arguments, gpu=gpu)[0]

    def run_on_ranks(
        self, size: int, function: Callable[..., T], *arguments: Any, gpu: Gpu | None = None
    ) -> list[T]:
        """Each rank is a process with a GPU of its own."""
        self._connection.send((size, gpu or Gpu(), function, arguments))
        results = [pickle.loads(result) for result in self._connection.recv()]
        for result in results:
            if isinstance(result, Failed):
                raise result
        return results


def serve(descriptor: int) -> None:
    for name in _LIBRARIES:
        importlib.import_module(name)
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_run_ranks(*connection.recv()))
    os._exit(0)  # Unloading torch takes seconds.


def _run_ranks(size: int, *job: Any) -> list[bytes]:
    """Each rank's pickled result, or else the first failure."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        results: dict[Any, bytes | None] = {}
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(
                target=_run_rank, args=(theirs, rank, size, port, *job)
            )
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            results[stack.enter_context(ours)] = None
        for _ in range(size):
            try:
                pipe: Any = wait([pipe for pipe in results if results[pipe] is None], _TIMEOUT_SECONDS)[0]
                has_failed, results[pipe] = pipe.recv()
            except (EOFError, IndexError):
                return [pickle.dumps(Failed("A rank died or hung."))]
            if has_failed:
                return [results[pipe] or b""]
        return [result for result in results.values() if result]


def _run_rank(
    pipe: Connection, rank: int, size: int, port: int, gpu: Gpu, function: Callable[..., Any], arguments: Any
) -> None:
    from tests.cuda_runtime.values import computing

    configure(gpu, devices=size)
    if size > 1:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    try:
        with computing() if gpu.has_values else contextlib.nullcontext():
            result = function(*arguments)
        take_counts()
        message = False, pickle.dumps(result)
    except Exception as error:
        failure = Failed(f"{type(error).__name__}: {error}")
        failure.add_note(f"On rank {rank}: {traceback.format_exc()}")
        message = True, pickle.dumps(failure)
    sys.stdout.flush()
    pipe.send(message)
    # Another rank may still need this one. The server ends them all.
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
