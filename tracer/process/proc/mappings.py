"""What a process has mapped, and the files behind its mappings."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from tracer.binary.elf import open_regular
from tracer.process.image.mappings import Mapping
from tracer.process.proc.process import DELETED, Process, read_text

_LINE = re.compile(r"^(\w+)-(\w+) (\S+) (\w+) (\S+) (\d+) *(.*)$", re.MULTILINE)


def parse_mappings(text: str) -> list[Mapping]:
    return [
        Mapping(
            int(start, 16),
            int(end, 16),
            permissions,
            int(offset, 16),
            device,
            int(inode),
            path.removesuffix(DELETED),
        )
        for start, end, permissions, offset, device, inode, path in _LINE.findall(text)
    ]


def read_mappings(process: Process) -> list[Mapping]:
    mappings = parse_mappings(read_text(process.live_folder() / "maps"))
    return [mappings[at] for at in latest_of(mappings)]


def latest_of(mappings: Sequence[Mapping]) -> list[int]:
    """Returns the indexes of those that no later line overlaps.

    The kernel lists a mapping again if it has grown between two reads of the file.
    """
    kept: list[int] = []
    for at, each in enumerate(mappings):
        while kept and mappings[kept[-1]].end > each.start:
            kept.pop()
        kept.append(at)
    return kept


def open_mapped_file(folder: Path, start: int, end: int) -> int:
    """Opens the very file that is mapped, even if it was replaced or is in another namespace."""
    return open_regular(str(_link_to(folder, start, end)))


def mapped_file(folder: Path, mapping: Mapping) -> Path | None:
    """Returns a path to the mapped file. With no root, there is none once it has been replaced."""
    link = _link_to(folder, mapping.start, mapping.end)
    try:
        link.stat()
    except PermissionError:
        with contextlib.suppress(OSError):
            if (path := Path(f"{folder}/root{mapping.path}")).stat().st_ino == mapping.inode:
                return path
        return None
    return link


def _link_to(folder: Path, start: int, end: int) -> Path:
    return folder / f"map_files/{start:x}-{end:x}"
