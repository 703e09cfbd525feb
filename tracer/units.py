"""Sizes, durations and counts, as users type and read them."""

import re

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])i?)?b?", re.ASCII)
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) ?(ms|s|m|min|h|d)?", re.ASCII)
_SECONDS = {None: 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LARGEST = 2**63


def parse_size(text: str) -> int:
    """Reads `4096`, `64k` or `1.5MiB`. Every prefix counts in powers of 1024."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        size: float = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")
        if size < _LARGEST:
            return round(size)
    raise ValueError(f"{text!r} is not a size. Write it like 4096, 64k or 1.5MiB.")


def parse_duration(text: str) -> float:
    """Reads `30`, `30s`, `5m` or `18h`, as seconds."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or not 0 < float(match[1]) < _LARGEST:
        raise ValueError(f"{text!r} is not a duration. Write it like 30, 30s, 5m or 18h.")
    return float(match[1]) * _SECONDS[match[2]]


def format_size(size: float) -> str:
    if abs(size) < 1023.5:
        return f"{round(size)} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        size /= 1024
        if abs(size) < 1023.95:
            break
    return f"{size:.1f} {unit}"


def format_change(size: float) -> str:
    return ("+" if size > 0 else "") + format_size(size)


def format_duration(seconds: float) -> str:
    if seconds < 0.00001:
        return f"{seconds * 1e6:.1f} us"
    if seconds < 0.0001:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
