"""The census of a core file."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tracer.capture.model.account import AccountPart, PartKind
from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.heap import Scan
from tracer.capture.model.processes import ProcessInfo
from tracer.commands.heap.census import Result, describe_memory, too_large, with_scan
from tracer.commands.heap.grouping import Grouper
from tracer.errors import MemtraceError
from tracer.memory.reachability.graph import TooManyPointers
from tracer.memory.reachability.unreached import find_roots
from tracer.memory.regions import regions_in
from tracer.memory.scan.scanner import Scanned
from tracer.memory.scan.walked import TooManyBlocks, WalkedBlocks, find_glibc
from tracer.process.core.reader import Core, read_core
from tracer.process.core.unpacking import open_core
from tracer.process.image.memory import PAGE, no_checkpoint
from tracer.session.progress import Interrupted, Progress
from tracer.units import format_size

_FILES_NAMED = 4
_NOTABLE_BYTES = 2**20


def census_of_core(
    path: Path, folders: Sequence[Path], progress: Progress, *, payloads: bool
) -> tuple[ProcessInfo, list[Caveat], Result]:
    """Also returns its process, and the notes for the report."""
    step = ""

    def checkpoint() -> None:
        if progress.is_due():
            progress.show(f"Reading {path}{step}")

    def on_unpacked(size: int) -> None:
        nonlocal step
        step = f": {format_size(size)} unpacked"
        checkpoint()

    try:
        with open_core(path, on_unpacked) as file:
            step = ""
            core = read_core(file, str(path), folders, checkpoint)
            return core.process, list(_notes(core)), _take(core, payloads)
    except TooManyBlocks, TooManyPointers:
        raise too_large(path) from None
    except Interrupted:
        raise MemtraceError(f"The reading of {path} was interrupted.", "Run it again.") from None
    except OSError as error:
        reason = error.strerror or "it is not a regular file"
        raise MemtraceError(
            f"Cannot read {path}: {reason}.", "Check its path and its owner."
        ) from None


def _take(core: Core, payloads: bool) -> Result:
    image, started, lacks = core.image, time.monotonic(), tuple(_lacks(core))
    glibc = find_glibc(image)
    blocks = WalkedBlocks(glibc)
    links = blocks.link(image, 0, no_checkpoint, lambda *_: None) if glibc or lacks else None
    pid, pages = core.process.pid, image.memory.pages
    census = describe_memory(pid, image, regions_in(image), pages, blocks, glibc)
    missing = (
        each for each in census.missing if not lacks or each.kind != CaveatKind.UNKNOWN_ALLOCATOR
    )
    census = replace(census, missing=(*lacks, *missing), is_core=True)
    if not (links and blocks.typed and census.walk):
        return census, []

    # A block may be all zeros, and have been in memory all the same.
    used = AccountPart(
        PartKind.USED, max(census.walk.used_bytes, census.account.bytes_of(PartKind.USED))
    )
    others = (each for each in census.account.parts if each.kind != PartKind.USED)
    census = replace(census, account=replace(census.account, parts=(used, *others)))
    links.drop_stale_roots(image)
    held_by, has_weak = find_roots(links, image.threads)
    unread = (Caveat(CaveatKind.UNREAD_MAPPING, name=each) for each in core.data_files[:1])
    doubts = () if held_by.all() else (*lacks, *unread)
    scan = Scan(len(pages) * PAGE, time.monotonic() - started, 0, True, has_weak, doubts)
    grouper = Grouper(blocks.chunks, blocks.typed, None)
    census = with_scan(census, Scanned(image, links, held_by, scan), blocks.chunks, grouper)
    return census, grouper.groups(pid, image.memory if payloads else None)


def _lacks(core: Core) -> Iterator[Caveat]:
    image = core.image
    if core.lost_bytes:
        yield Caveat(CaveatKind.CORE_CUT_SHORT, figures=(core.lost_bytes,))
    elif not image.threads:
        yield Caveat(CaveatKind.CORE_LACKS_NOTES)
    elif not any(image.memory.read(each.sp, 1) for each in image.threads):
        yield Caveat(CaveatKind.CORE_LACKS_MEMORY)


def _notes(core: Core) -> Iterator[Caveat]:
    yield Caveat(CaveatKind.FROM_CORE)
    if names := list(dict.fromkeys(core.unmatched)):
        listed = [*names[:_FILES_NAMED], *["others"] * (len(names) > _FILES_NAMED)]
        yield Caveat(CaveatKind.FILES_NOT_FOUND, name=", ".join(listed))
    if core.not_dumped >= _NOTABLE_BYTES:
        yield Caveat(CaveatKind.MEMORY_NOT_DUMPED, figures=(min(core.not_dumped, 2**62),))
