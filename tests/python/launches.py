"""Real processes that are the ranks of one launch, and run function after function."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import traceback

import children
import devices


class Failed(Exception):
    """A rank's exception, as its message. Its frames are a note."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    def __init__(self, size, local_size=None):
        self.size, self.local_size = size, local_size or size
        self._held = contextlib.ExitStack()
        self.processes, self._orders, self._pipes = [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._held.close()
        self.processes, self._orders, self._pipes = [], [], []

    def order(self, function, *arguments):
        if not self.processes:
            self._start()
        for orders in self._orders:
            orders.send((function, arguments))

    def result(self, rank):
        """What the function returned, or `Failed`, or None if the rank died."""
        try:
            return pickle.loads(children.receive(self._pipes[rank]))
        except EOFError:
            return None

    def attempt(self, function, *arguments):
        self.order(function, *arguments)
        return [self.result(rank) for rank in range(self.size)]

    def run(self, function, *arguments):
        """Each rank's result. After a failure the next call has new processes."""
        try:
            results = self.attempt(function, *arguments)
            for result in results:
                if isinstance(result, Failed):
                    raise result
        except BaseException:
            self.__exit__()
            raise
        return results

    def _start(self):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
        shared |= {"WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.local_size, "GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(self.size):
            theirs, ours = multiprocessing.Pipe(duplex=False)
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank % self.local_size}
            if not devices.use_cpu():
                # NCCL lets ranks share a GPU only if each claims to be on a host of its own.
                variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
            process, pipe = self._held.enter_context(children.started(_serve, theirs, variables))
            self.processes.append(process)
            self._orders.append(self._held.enter_context(ours))
            self._pipes.append(pipe)


def rank():
    return int(os.environ.get("RANK", 0))


def _serve(pipe, orders, variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    while True:
        function, arguments = orders.recv()
        try:
            result = function(*arguments)
        except BaseException as error:
            result = Failed(str(error))
            result.add_note(f"On rank {rank()}: {traceback.format_exc()}")
        # The pipe's own pickler would share tensors, which then need their process to live.
        pipe.send(pickle.dumps(result))
