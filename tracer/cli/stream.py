"""Output that never makes memtrace wait, however slowly it is read."""

import os
import select
import threading
from collections import deque


class Stream:
    """A thread of its own writes. After an error, the rest is thrown away."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, bytes]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        # How many bytes have yet to be written, and the first error on each descriptor.
        self.backlog = 0
        self.errors: dict[int, OSError] = {}

    def write(self, descriptor: int, data: bytes) -> None:
        with self._changed:
            self._queue.append((descriptor, data))
            self.backlog += len(data)
            self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._keep_writing, daemon=True)
            self._thread.start()

    def flush(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, seconds)

    def write_now(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and descriptor not in self.errors:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except OSError as error:
                self.errors[descriptor] = error

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                descriptor, data = self._queue[0]
            self.write_now(descriptor, data)
            with self._changed:
                self._queue.popleft()
                self.backlog -= len(data)
                self._changed.notify_all()
