"""Loads only what is used of a large library."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def only_what_is_used() -> Iterator[None]:
    """Makes every import within it lazy, also the library's own.

    It is not the rule for all of memtrace, since no import may fall into a target's pause.
    """
    before = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports(before)
