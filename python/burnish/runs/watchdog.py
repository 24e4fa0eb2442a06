"""A process that kills a run whose GIL stays locked after a second stop signal.

Code that hangs in C while holding the GIL blocks every thread of the run. This script is started by its path,
with the run's process id and the seconds to wait. It copies signal numbers from stdin to stdout.
"""

import array
import fcntl
import os
import select
import signal
import sys
import termios

_POLL_SECONDS = 0.25


def watch(process: int, seconds: float) -> None:
    stops, count = (signal.SIGINT, signal.SIGTERM), 0
    for number in stops:
        signal.signal(number, signal.SIG_IGN)
    unread = array.array("i", [0])
    while True:
        if select.select([0], [], [], _POLL_SECONDS if count > 1 else None)[0]:
            if not (byte := os.read(0, 1)):
                return
            count += byte[0] in stops
            os.write(1, byte)
            continue
        # These bytes pile up only while the run's reading thread cannot get the GIL.
        os.write(1, b"\0")
        fcntl.ioctl(1, termios.FIONREAD, unread)
        if unread[0] * _POLL_SECONDS > seconds:
            os.write(2, b"burnish: a function did not return after a second signal, so the run is killed\n")
            os.kill(process, signal.SIGKILL)
            return


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    watch(int(sys.argv[1]), float(sys.argv[2]))
