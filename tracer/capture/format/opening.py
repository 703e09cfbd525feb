"""Opens whatever a user gives to `report` or `diff`: a capture, or a pprof heap profile."""

import contextlib
import gzip
import zlib
from pathlib import Path

from tracer.capture.format import file
from tracer.capture.format.codec import Malformed
from tracer.capture.format.pprof_import import NotAProfile, from_pprof
from tracer.capture.format.text_profile import is_text_profile
from tracer.capture.format.validation import validate
from tracer.capture.model.run import Capture
from tracer.errors import MemtraceError
from tracer.units import format_size

_GZIP = b"\x1f\x8b"
# The first byte of a protocol buffer names one of a profile's fields.
_PROFILE_STARTS = b"\x0a\x12\x1a\x22\x2a\x32\x48\x50\x5a\x60"


def is_capture(path: Path) -> bool:
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error):
        if path.is_file():
            with gzip.open(path) as stream:
                return stream.read(len(file.SIGNATURE)) == file.SIGNATURE
    return False


def open_capture(path: Path, rename: file.Rename = lambda frames: {}) -> Capture:
    try:
        if path.exists() and not path.is_file():
            raise MemtraceError(f"{path} is not a regular file.", "Give the file that -w saved.")
        with path.open("rb") as raw:
            is_compressed = raw.read(2) == _GZIP
        with gzip.open(path) if is_compressed else path.open("rb") as stream:
            start = stream.read(len(file.SIGNATURE))
            if start == file.SIGNATURE and is_compressed:
                return file.load(path, rename)
            if not start or not (start[0] in _PROFILE_STARTS or is_text_profile(start)):
                raise NotAProfile
            content = start + stream.read(file.MAX_BYTES)
        if len(content) > file.MAX_BYTES:
            raise NotAProfile(f"over {format_size(file.MAX_BYTES)}")
        validate(profile := from_pprof(content, path.name))
        return profile
    except NotAProfile as reason:
        raise MemtraceError(
            f"{path} is {str(reason) or 'neither a memtrace capture nor a pprof heap profile'}.",
            "Give a file that -w saved, or a heap profile of Go, tcmalloc or jemalloc.",
        ) from None
    except EOFError:
        raise _damaged(path, "it is cut short") from None
    except (zlib.error, gzip.BadGzipFile, Malformed) as error:
        raise _damaged(path, error) from None
    except OSError as error:
        raise MemtraceError(
            f"Cannot read {path}: {error.strerror}.", "Check its path and its owner."
        ) from None


def _damaged(path: Path, reason: object) -> MemtraceError:
    return MemtraceError(
        f"{path} is damaged: {str(reason)[:200]}.", "Copy it again from the host that saved it."
    )
