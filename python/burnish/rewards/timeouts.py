"""Interrupts a user's function that exceeds its timeout, and shows where in their code an error was."""

import asyncio
import os
import signal
import site
import sysconfig
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError

# A function that catches everything is interrupted again after this many seconds.
REPEAT_SECONDS = 0.5


class RewardTimeout(BaseException):
    """Raised inside a function that timed out. It is not an `Exception`, since graders catch those."""


# SystemExit is included because a grader may run model-written code that calls `exit`.
REWARD_ERRORS = (Exception, SystemExit, RewardTimeout)


def call_with_timeout(seconds: float | None, call: Callable[[], Any]) -> Any:
    """Runs `call` on this thread. It avoids SIGALRM, which graders such as math-verify use themselves."""
    if seconds is None:
        return call()
    if threading.current_thread() is not threading.main_thread():
        raise BurnishError("reward_timeout can only interrupt the main thread. Train there, or unset it.")
    deadline, running = time.monotonic() + seconds, False
    raised: list[RewardTimeout] = []

    def interrupt(*_: object) -> None:
        if running and time.monotonic() >= deadline:
            raised.append(RewardTimeout())
            raise raised[-1]

    stop_alarms = _start_alarms(seconds, interrupt)
    try:
        running = True
        return call()
    finally:
        running = False
        stop_alarms()
        # The function may have caught the interruption. The first one shows where it was at the timeout.
        if raised:
            raise raised[0]


def _start_alarms(seconds: float, handler: Callable[..., None]) -> Callable[[], None]:
    """Starts a thread to interrupt a function that blocks, and a CPU timer for one that holds the GIL."""
    stopped, caller = threading.Event(), threading.get_ident()

    def wake() -> None:
        wait = seconds
        while not stopped.wait(wait):
            signal.pthread_kill(caller, signal.SIGVTALRM)
            wait = REPEAT_SECONDS

    def stop() -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        stopped.set()
        alarm_thread.join()
        # Ignoring the signal discards one that is still pending, which would otherwise end the process.
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        signal.signal(signal.SIGVTALRM, previous)

    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds + REPEAT_SECONDS, REPEAT_SECONDS)
    alarm_thread = threading.Thread(target=wake, daemon=True)
    alarm_thread.start()
    return stop


async def await_with_timeout(seconds: float | None, pending: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            result = await pending
    except TimeoutError as error:
        if not limit.expired():
            raise
        # The cancellation's traceback shows the line at which the function was waiting.
        raise RewardTimeout().with_traceback((error.__cause__ or error).__traceback__) from None
    # A coroutine that blocks the loop cannot be cancelled.
    if (deadline := limit.when()) is not None and asyncio.get_running_loop().time() > deadline:
        raise RewardTimeout
    return result


def describe_error(error: BaseException) -> str:
    """Returns the error on one line, followed by the traceback frames that are in the user's own code."""
    return f"{type(error).__name__}: {error}{user_traceback(error)}"


def user_traceback(error: BaseException) -> str:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1])
    libraries = (*(f"{folder}{os.sep}" for folder in folders), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return "\n" + "".join(traceback.format_list(own)).rstrip() if own else ""
