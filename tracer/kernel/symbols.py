"""The addresses of the kernel's own symbols."""

import re
from collections.abc import Iterable
from pathlib import Path


def kernel_addresses(names: Iterable[str]) -> dict[str, int]:
    """A symbol that the kernel hides is left out, or is 0."""
    pattern = rf"^(\w+) \w ({'|'.join(names)})$"
    found = re.findall(pattern, Path("/proc/kallsyms").read_text(), re.MULTILINE)
    return {name: int(address, 16) for address, name in found}
