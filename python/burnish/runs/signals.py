"""Defers Ctrl-C and SIGTERM until the current step, or the model, has been saved."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import IO, cast

from burnish.errors import Stopped
from burnish.notices import notice

_SECONDS_TO_UNWIND = 2.0
_POLL_SECONDS = 0.25
_SECONDS_HUNG = 5.0


class Terminated(KeyboardInterrupt):
    """Raised by a second SIGTERM inside a reward function, a callback or a dataset."""


class StopSignals:
    """Handles stop signals. `received` is the first one, and a second Ctrl-C raises `KeyboardInterrupt`.

    Launchers often deliver one SIGTERM twice, so a second SIGTERM never interrupts the engine or a save. It
    interrupts only the user's own code, and only within `interruptible`.
    """

    def __init__(self, waits_for: str = "this step is done and saved") -> None:
        self.received: int | None = None
        self.is_urgent = False
        self._waits_for = waits_for
        self._may_interrupt = False
        self._finished = threading.Event()

    @contextmanager
    def handling(self, *, may_hang: bool = True) -> Iterator[None]:
        """Installs the handlers on the main thread.

        `may_hang` adds a watchdog in case the user's code hangs.
        """
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                self._install_handlers(undo, may_kill=may_hang and not _is_interactive())
            try:
                yield
            finally:
                self._finished.set()

    @contextmanager
    def interruptible(self, allowed: bool = True) -> Iterator[None]:
        earlier, self._may_interrupt = self._may_interrupt, allowed
        try:
            yield
        finally:
            self._may_interrupt = earlier

    def _install_handlers(self, undo: ExitStack, *, may_kill: bool) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        undo.callback(os.close, writer)
        signals = _through_watchdog(reader) if may_kill else open(reader, "rb", buffering=0)  # noqa: SIM115
        threading.Thread(target=self._watch, args=(signals,), daemon=True).start()
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        # Forked workers of a reward function must get the default handlers, so that they can be terminated.
        os.register_at_fork(after_in_child=undo.close)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            self.is_urgent = True
            raise KeyboardInterrupt
        if self.received and self._can_interrupt(frame):
            raise Terminated
        self.received = number

    def _can_interrupt(self, frame: FrameType | None) -> bool:
        """Whether the user's code is running. While the engine computes, the innermost frame is Burnish's."""
        package = frame and str(frame.f_globals.get("__name__")).partition(".")[0]
        return self._may_interrupt and package != "burnish"

    def _watch(self, signals: AbstractContextManager[IO[bytes]]) -> None:
        """Reads the wakeup pipe, which gets a signal at once.

        The handler runs only when the engine calls back.
        """
        is_repeated = False
        with signals as pipe:
            numbers = (byte[0] for byte in iter(lambda: pipe.read(1), b""))
            for count, number in enumerate(n for n in numbers if n in (signal.SIGINT, signal.SIGTERM)):
                if count == 0:
                    notice(f"stopping when {self._waits_for}; Ctrl-C again stops without saving")
                elif number == signal.SIGINT:
                    if not self._finished.wait(_SECONDS_TO_UNWIND):
                        _exit(signal.SIGINT)
                elif not is_repeated:
                    is_repeated = True
                    threading.Thread(target=self._end_hung_code, daemon=True).start()

    def _end_hung_code(self) -> None:
        """Interrupts, and finally exits from, user code that is still running after a second SIGTERM."""
        main, seconds = threading.main_thread().ident or 0, 0.0
        while not self._finished.wait(_POLL_SECONDS):
            seconds = seconds + _POLL_SECONDS if self._can_interrupt(sys._current_frames().get(main)) else 0
            if seconds == _SECONDS_TO_UNWIND:
                signal.pthread_kill(main, signal.SIGTERM)
            elif seconds == _SECONDS_HUNG:
                notice("a function did not return after a second SIGTERM, so the run ends without saving")
                _exit(signal.SIGTERM)


def _through_watchdog(reader: int) -> AbstractContextManager[IO[bytes]]:
    """Starts the watchdog process, which relays the signals. It exits when the pipe is closed."""
    script = Path(__file__).with_name("watchdog.py")
    command = [sys.executable, "-I", "-S", str(script), str(os.getpid()), str(2 * _SECONDS_HUNG)]
    with open(reader, "rb") as pipe:
        watchdog = subprocess.Popen(command, 0, stdin=pipe, stdout=subprocess.PIPE, start_new_session=True)

    @contextmanager
    def output() -> Iterator[IO[bytes]]:
        with watchdog:
            yield cast(IO[bytes], watchdog.stdout)

    return output()


def _is_interactive() -> bool:
    """Whether this is a notebook or a REPL, whose process must not be killed."""
    return hasattr(sys, "ps1")


def _exit(number: int) -> None:
    if not _is_interactive():
        os._exit(128 + number)


@contextmanager
def defer_signals(folder: Path) -> Iterator[None]:
    """Lets a save finish despite any signal, and then raises `Stopped`. During a run, the run raises it."""
    if isinstance(stops := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
        with stops.interruptible(False):
            yield
        return
    stops = StopSignals("the model is saved")
    with stops.handling(may_hang=False):
        yield
    if stops.received:
        raise Stopped(stops.received, saved_model=folder)
