"""Ctrl-Z. The probes stay while memtrace is suspended, so something has to watch their cost."""

import os
import signal
import time
from collections.abc import Callable

_TICK_SECONDS = 0.05


def suspend(needs_attention: Callable[[], bool]) -> None:
    """Returns when memtrace is continued: by the user, or because a target needs it."""
    own_pid = os.getpid()
    if not (watcher := os.fork()):
        try:
            os.setsid()
            while os.getppid() == own_pid:
                time.sleep(_TICK_SECONDS)
                if needs_attention():
                    os.kill(own_pid, signal.SIGCONT)
        finally:
            os._exit(0)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    os.kill(watcher, signal.SIGKILL)
    os.waitpid(watcher, 0)
