"""The one kind of failure that memtrace explains to its user."""

import errno


class MemtraceError(Exception):
    """Says why a job cannot be done, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def is_out_of_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)
