"""Runs in processes of their own, for tests that kill them or limit their disk.

Each is forked from a server that has only imported the libraries, which takes seconds to do again.
"""

import contextlib
import multiprocessing
import os
import resource
import sys

import torch

_LIBRARIES = ["pytest", "peft", "burnish.trainers", "transformers.models.llama.modeling_llama"]
PATIENCE = 120


@contextlib.contextmanager
def started(function, *arguments):
    """Gives the process, and a pipe from `function(pipe, *arguments)`. It is killed at the end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(function, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield process, ours
    finally:
        process.kill()
        process.join()
        ours.close()


def receive(pipe):
    assert pipe.poll(PATIENCE), "the child sent nothing"
    return pipe.recv()


def answer(function, *arguments):
    """The first thing that the function sends."""
    with started(function, *arguments) as (_, pipe):
        return receive(pipe)


def limit_file_size(room):
    """Makes writes fail that would take a file past `room` bytes. Python ignores the signal."""
    sys.dont_write_bytecode = True
    # The child's output goes to one of pytest's files, which may be past the limit already.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))


def _main(function, *arguments):
    torch.set_num_threads(1)
    function(*arguments)
