"""Opens a core, and first unpacks one that systemd-coredump has compressed."""

import contextlib
import ctypes
import errno
import io
import lzma
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path

from tracer.binary.elf import open_regular
from tracer.errors import MemtraceError
from tracer.units import format_size

_PIECE_BYTES = 2**20
_ZEROS = bytes(2**16)
# The disk may be the target's too.
_SPARE_DISK_BYTES = 2**28
MAX_BYTES = 2**40
_LZ4_VERSION = 100

# Is told how many bytes have been unpacked.
Progress = Callable[[int], None]


def open_core(path: Path, progress: Progress) -> io.FileIO:
    """Returns the file itself, or a nameless copy. That ends where a damaged stream breaks off."""
    file = io.FileIO(open_regular(str(path)))
    readers = {b"\x28\xb5\x2f\xfd": _zstd, b"\xfd7zX": _xz, b"\x04\x22\x4d\x18": _lz4}
    if not (reader := readers.get(os.pread(file.fileno(), 4, 0))):
        return file
    # /tmp is often in memory.
    folder = os.environ.get("TMPDIR", "/var/tmp")
    copy = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
    with file, contextlib.suppress(EOFError, lzma.LZMAError, zstd.ZstdError):
        for piece in reader(file):
            if not copy.tell() and not piece.startswith(b"\x7fELF"):
                break
            _append(copy, piece, path, folder)
            progress(copy.tell())
    copy.truncate()
    return copy


def _append(copy: io.FileIO, piece: bytes, path: Path, folder: str) -> None:
    if copy.tell() > MAX_BYTES:
        raise MemtraceError(
            f"{path} unpacks to over {format_size(MAX_BYTES)}.", "Check where it came from."
        )
    if shutil.disk_usage(folder).free < _SPARE_DISK_BYTES:
        raise MemtraceError(
            f"{folder} has no room to unpack {path}.", "Set TMPDIR to a folder that has."
        )
    for at in range(0, len(piece), len(_ZEROS)):
        if (part := piece[at : at + len(_ZEROS)]) == _ZEROS:
            copy.seek(len(part), os.SEEK_CUR)
        elif copy.write(part) < len(part):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _zstd(file: io.FileIO) -> Iterator[bytes]:
    with zstd.ZstdFile(file) as stream:
        yield from iter(lambda: stream.read1(_PIECE_BYTES), b"")


def _xz(file: io.FileIO) -> Iterator[bytes]:
    with lzma.LZMAFile(file) as stream:
        yield from iter(lambda: stream.read1(_PIECE_BYTES), b"")


def _lz4(file: io.FileIO) -> Iterator[bytes]:
    """Uses the library that systemd itself does."""
    try:
        library = ctypes.CDLL("liblz4.so.1")
    except OSError:
        raise MemtraceError("This core needs liblz4.", "Install liblz4-1, or lz4-libs.") from None
    context, output = ctypes.c_void_p(), ctypes.create_string_buffer(_PIECE_BYTES)
    library.LZ4F_createDecompressionContext(ctypes.byref(context), _LZ4_VERSION)
    library.LZ4F_decompress.restype = ctypes.c_ssize_t
    try:
        data, made = b"", ctypes.c_size_t()
        while (data := data or file.read(_PIECE_BYTES)) or made.value:
            made, used = ctypes.c_size_t(_PIECE_BYTES), ctypes.c_size_t(len(data))
            sizes = ctypes.byref(made), ctypes.byref(used)
            if library.LZ4F_decompress(context, output, sizes[0], data, sizes[1], None) < 0:
                return
            data = data[used.value :]
            if made.value:
                yield output[: made.value]  # type: ignore[misc]
    finally:
        library.LZ4F_freeDecompressionContext(context)
