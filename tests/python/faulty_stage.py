"""Stages for test_check.py, with a check for each way to fail."""

import dataclasses
import os
import signal
import time

from burnish.check.worker import Check, Result


def passes(name):
    return Result.measured(name, 1e-7, 1e-5)


def raises(name):
    print(dict(os.environ, PROXY="https://user:hunter2@proxy.invalid", FILE=os.path.expanduser("~/file")))
    raise RuntimeError("an illegal memory access")


def checks(job):
    yield Check("too large", lambda name: Result.measured(name, 1.0, 1e-5))
    yield Check("not a number", lambda name: Result.measured(name, float("nan"), 1e-5))
    yield Check("raises", raises)
    yield Check("crashes", lambda _: os.kill(os.getpid(), signal.SIGSEGV))
    yield Check("passes", passes)


def hanging_checks(job):
    yield Check("hangs", lambda _: time.sleep(600))
    yield Check("passes", passes)


def checks_on_two_ranks(job):
    def die_once_both_have_started(_):
        while not dataclasses.replace(job, rank=0).events_file.read_text():
            time.sleep(0.01)
        os._exit(3)

    yield Check("rank 1 dies", die_once_both_have_started if job.rank == 1 else lambda _: time.sleep(600))
    yield Check("passes", passes)


def environment(job):
    yield Check("device", lambda name: Result(name, "passed", facts={"device": "cpu", "path": "a test's"}))
