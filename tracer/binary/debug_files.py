"""Finding the symbols and DWARF that were stripped from a file, where debuggers look for them."""

import contextlib
import lzma
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from tracer.binary.elf import MAX_READ_BYTES, ElfFile, MalformedElf, open_regular

DEBUG_FOLDER = "/usr/lib/debug"
_MAX_MINI_DEBUG_BYTES = 64 * 2**20


def find_debug_file(elf: ElfFile, roots: Sequence[str]) -> ElfFile | None:
    """Looks for a file's separate debug file.

    `roots` are the file systems to look in: the target's, and memtrace's own.
    """
    name, _, padded_crc = elf.contents(".gnu_debuglink").partition(b"\0")
    crc = int.from_bytes(padded_crc[-4:], "little")
    for path in _candidates(elf, PurePosixPath(name.decode(errors="surrogateescape")).name):
        for root in roots:
            with contextlib.suppress(OSError, MalformedElf):
                found = ElfFile(open_regular(f"{root}/{path}"), path)
                is_match = found.build_id == elf.build_id if elf.build_id else _crc(found) == crc
                if is_match and (found.symbols or has_dwarf(found)):
                    return found
    return None


def build_id_path(build_id: str) -> str:
    return f".build-id/{build_id[:2]}/{build_id[2:]}.debug"


def has_dwarf(elf: ElfFile) -> bool:
    return bool(elf.section(".debug_info") or elf.section(".zdebug_info"))


def mini_debug_file(elf: ElfFile) -> ElfFile | None:
    """Returns the MiniDebugInfo: a compressed ELF file with the symbols that are not exported."""
    with contextlib.suppress(lzma.LZMAError, MalformedElf):
        decompressor = lzma.LZMADecompressor(memlimit=2 * _MAX_MINI_DEBUG_BYTES)
        content = decompressor.decompress(elf.contents(".gnu_debugdata"), _MAX_MINI_DEBUG_BYTES)
        return ElfFile.from_bytes(content, elf.path)
    return None


def _candidates(elf: ElfFile, link: str) -> Iterator[str]:
    if elf.build_id:
        yield f"{DEBUG_FOLDER}/{build_id_path(elf.build_id)}"
    if link:
        folder = PurePosixPath(elf.path).parent
        yield from (f"{folder}/{link}", f"{folder}/.debug/{link}", f"{DEBUG_FOLDER}{folder}/{link}")


def _crc(elf: ElfFile) -> int:
    return zlib.crc32(elf.read(0, min(elf.size, MAX_READ_BYTES)))
