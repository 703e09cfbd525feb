"""The capture file: two lines of JSON, compressed with gzip. docs/captures.md describes it."""

import contextlib
import gzip
import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer.capture.format.codec import Decoder, Encoder, Malformed, member
from tracer.capture.format.fitting import cut_down
from tracer.capture.format.migration import upgrade_from_1
from tracer.capture.format.validation import validate
from tracer.capture.model.kinds import KINDS
from tracer.capture.model.run import Capture
from tracer.capture.model.stacks import Frame
from tracer.errors import MemtraceError
from tracer.units import format_size

FORMAT, VERSION = "memtrace capture", 2
MAX_BYTES = 2**28
SIGNATURE = json.dumps({"format": FORMAT})[:-1].encode()
_MAX_HEADER_BYTES = 1024
_MARGIN, _LEAST_SHARE = 0.97, 0.05

Rename = Callable[[list[Frame]], dict[int, tuple[Frame, ...]]]


def to_bytes(capture: Capture) -> bytes:
    """What does not fit is left out, and counted in the capture."""
    body, share = _body(capture), 1.0
    while len(body) > MAX_BYTES:
        share *= _MARGIN * MAX_BYTES / len(body)
        body = _body(smaller := cut_down(capture, share))
        if share < _LEAST_SHARE:
            if smaller == capture:
                raise MemtraceError(
                    f"The capture would be over {format_size(MAX_BYTES)}.", "Trace fewer processes."
                )
            capture, share = cut_down(capture, 0), 1.0
    header = {
        "format": FORMAT,
        "version": VERSION,
        "command": capture.command,
        "bytes": len(body),
    }
    return gzip.compress(json.dumps(header).encode() + b"\n" + body, compresslevel=3)


def _body(capture: Capture) -> bytes:
    encoder = Encoder()
    findings = encoder.encode(capture)
    tables = {"frames": encoder.frames, "stacks": encoder.stacks, "capture": findings}
    return json.dumps(tables, separators=(",", ":")).encode() + b"\n"


def load(path: Path, rename: Rename = lambda frames: {}) -> Capture:
    """Raises Malformed, or what gzip does."""
    with gzip.open(path) as file:
        header = _parse(file.readline(_MAX_HEADER_BYTES))
        size = member(header, "bytes", int) if member(header, "version", int) <= VERSION else 0
        _check_header(path, header["version"], size)
        # Reading to the end has gzip verify its checksum.
        body = file.read(size + 1)
    if len(body) != size:
        raise Malformed("its length is not the one in its header")
    tables = _parse(body)
    if not (kind := KINDS.get(member(header, "command", str))):
        raise MemtraceError(
            f"{path} is from a command that this memtrace lacks: {header['command'][:40]}.",
            "Install a newer memtrace.",
        )
    if header["version"] < VERSION:
        upgrade_from_1(tables)
    decoder = Decoder(member(tables, "frames", list), member(tables, "stacks", list), rename)
    capture: Capture = decoder.decode(kind, member(tables, "capture", dict))
    validate(capture)
    return capture


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Malformed(error) from None


def _check_header(path: Path, version: int, size: int) -> None:
    if version > VERSION:
        raise MemtraceError(
            f"{path} has capture format {version}, and this memtrace reads up to {VERSION}.",
            "Install a newer memtrace.",
        )
    if not 0 < size <= MAX_BYTES:
        raise MemtraceError(
            f"{path} claims to hold {format_size(size)}, and the limit is "
            f"{format_size(MAX_BYTES)}.",
            "memtrace saves no such file: check where it came from.",
        )


class CaptureFile:
    """A path that is known to be writable. Each save replaces the file whole, or not at all."""

    def __init__(self, path: Path, *, force: bool) -> None:
        self._path = path
        self._may_replace = force
        try:
            self._folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            with contextlib.suppress(FileNotFoundError):
                self._check_existing(path.lstat().st_mode)
            os.unlink(self._write_draft(b""), dir_fd=self._folder)
        except OSError as error:
            raise self._unwritable(error) from None

    def save(self, capture: Capture) -> None:
        try:
            if not self._may_replace and os.path.lexists(self._path):
                self._check_existing(stat.S_IFREG)
            draft = self._write_draft(to_bytes(capture))
            os.rename(draft, self._path.name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError as error:
            raise self._unwritable(error) from None
        self._may_replace = True

    def _check_existing(self, mode: int) -> None:
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise MemtraceError(
                f"{self._path} is not a regular file.", "Give -w the name of a file."
            )
        if not self._may_replace:
            raise MemtraceError(
                f"{self._path} exists already.", "Choose another name, or add --force."
            )

    def _write_draft(self, content: bytes) -> str:
        draft = f".memtrace-{os.urandom(8).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(draft, flags, 0o600, dir_fd=self._folder), "wb", 0) as file:
            try:
                # Some file systems have no owners.
                with contextlib.suppress(KeyError, ValueError, PermissionError):
                    os.fchown(
                        file.fileno(), int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
                    )
                while content:
                    content = content[file.write(content) :]
                os.fsync(file.fileno())
            except OSError:
                os.unlink(draft, dir_fd=self._folder)
                raise
        return draft

    def _unwritable(self, error: OSError) -> MemtraceError:
        return MemtraceError(
            f"Cannot save the capture as {self._path}: {error.strerror}.",
            "Give -w a path in a folder that exists, is writable and has room.",
        )
