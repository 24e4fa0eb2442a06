"""Where the user's code runs while the engine generates: on the main thread, or on one event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """There is only one, since a user's clients and semaphores stay bound to the loop that first used
    them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A task that calls `exit` ends `run_forever`. Whoever awaits that task gets the exception too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="burnish-tools", daemon=True).start()
    return loop


def _fill(future: "Future[T]", work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except StopIteration as error:  # An asyncio future cannot hold one, so its task would never wake.
            stopped = RuntimeError("an iterator has run out (StopIteration)")
            future.set_exception(stopped.with_traceback(error.__traceback__))
        except Exception as error:
            future.set_exception(error)


async def on_new_thread(work: Callable[[], T]) -> T:
    """The thread is a daemon, so that a call which never returns does not keep the process alive."""
    future: Future[T] = Future()
    threading.Thread(target=_fill, args=(future, work), daemon=True).start()
    return await asyncio.wrap_future(future)


class TaskGroup:
    """The coroutines of one rollout, and the calls that they hand to the thread that is in `serve`."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._tasks: list[Future[Any]] = []

    def start(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        """If the coroutine fails, `serve` raises its error."""
        task = asyncio.run_coroutine_threadsafe(coroutine, event_loop())
        self._tasks.append(task)
        task.add_done_callback(lambda _: self._calls.put(task.result))
        return task

    async def on_main_thread(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._calls.put(lambda: _fill(future, work))
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        """Makes the calls, in order, until `stop`."""
        try:
            while call := self._calls.get():
                call()
        except BaseException:
            self.cancel()
            raise

    def stop(self) -> None:
        self._calls.put(None)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Serves until this coroutine has finished."""
        task = self.start(coroutine)
        task.add_done_callback(lambda _: self.stop())
        self.serve()
        return task.result()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
