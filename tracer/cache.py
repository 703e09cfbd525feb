"""A folder of results that are slow to compute. Only root may write it, since root trusts it."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

DEFAULT_FOLDER = "/var/cache/memtrace"
MAX_BYTES = 512 * 2**20
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{40}(\.[0-9a-f]{16})?")


def folder() -> Path:
    return Path(os.environ.get("MEMTRACE_CACHE", DEFAULT_FOLDER))


def cached(kind: str, key: str, compute: Callable[[], bytes]) -> bytes:
    """Returns what `compute` gave for this key before, or calls it now."""
    name = f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:40]}"
    directory = _open_folder()
    if directory is None:
        return compute()
    try:
        content = _read(directory, name)
        if content is None:
            content = compute()
            # A full or read-only disk only makes the next start slower.
            with contextlib.suppress(OSError):
                _write(directory, name, content)
                _trim(directory)
        return content
    finally:
        os.close(directory)


def usable() -> bool:
    directory = _open_folder()
    if directory is not None:
        os.close(directory)
    return directory is not None


def _open_folder() -> int | None:
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    status = os.fstat(directory)
    if status.st_uid == 0 and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return directory
    os.close(directory)
    return None


def _read(directory: int, name: str) -> bytes | None:
    try:
        with os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=directory), "rb") as file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == digest else None


def _write(directory: int, name: str, content: bytes) -> None:
    draft = f"{name}.{os.urandom(8).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with os.fdopen(os.open(draft, flags, 0o600, dir_fd=directory), "wb") as file:
            file.write(hashlib.sha256(content).digest())
            file.write(content)
        os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError:
        os.unlink(draft, dir_fd=directory)
        raise


def _trim(directory: int) -> None:
    """Deletes the oldest entries beyond MAX_BYTES, and nothing that memtrace did not write."""
    entries = [
        (entry.stat().st_mtime, entry.stat().st_size, entry.name)
        for entry in os.scandir(directory)
        if _ENTRY.fullmatch(entry.name)
    ]
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            os.unlink(name, dir_fd=directory)
