"""Ctrl-C and SIGTERM, which a run puts off until it can save a whole step."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from burnish.notices import notice

_SECONDS_TO_UNWIND = 2.0


class Stops:
    """`asked` is the signal that has come, if one has. A second Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self.asked: int | None = None
        self.is_urgent = False
        self._over = threading.Event()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Does nothing off the main thread, where Python takes no signals."""
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                self._take_over(undo)
            try:
                yield
            finally:
                self._over.set()

    def _take_over(self, undo: ExitStack) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        undo.callback(os.close, writer)
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
        # A reward function's worker processes must still end when they are told to.
        os.register_at_fork(after_in_child=undo.close)

    def _handle(self, number: int, _frame: object) -> None:
        if self.asked and number == signal.SIGINT:
            self.is_urgent = True
            raise KeyboardInterrupt
        self.asked = number

    def _watch(self, reader: int) -> None:
        """Python runs a handler only when the engine next calls back, but writes to this pipe at once."""
        with open(reader, "rb", buffering=0) as pipe:
            numbers = (byte[0] for byte in iter(lambda: pipe.read(1), b""))
            for count, number in enumerate(n for n in numbers if n in (signal.SIGINT, signal.SIGTERM)):
                if count == 0:
                    notice("stopping when this step is done and saved; Ctrl-C again stops without saving")
                elif number == signal.SIGINT:
                    self._exit_unless_over()

    def _exit_unless_over(self) -> None:
        # A notebook or a prompt holds more than this run, so its process is left alive.
        if not self._over.wait(_SECONDS_TO_UNWIND) and not hasattr(sys, "ps1"):
            os._exit(128 + signal.SIGINT)
