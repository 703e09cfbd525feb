"""The one kind of failure that memtrace explains to its user."""

import contextlib
import errno
from collections.abc import Iterator


class MemtraceError(Exception):
    """Says why a job cannot be done, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.cause, self.remedy)


def is_out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


@contextlib.contextmanager
def unless_out_of_descriptors(*others: type[Exception]) -> Iterator[None]:
    """Passes over a target's file that cannot be read, but not over a fault of memtrace's own."""
    try:
        yield
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
    except others:
        pass
