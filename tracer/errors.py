"""The one kind of failure that memtrace explains to its user."""


class MemtraceError(Exception):
    """Says why a job cannot be done, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
