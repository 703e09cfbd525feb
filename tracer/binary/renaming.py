"""Names a capture's frames afterwards, from debug files that match by build id."""

import contextlib
import http.client
import os
import re
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracer.binary.debug_files import build_id_path, has_dwarf
from tracer.binary.elf import MAX_READ_BYTES, ElfFile, MalformedElf, open_regular
from tracer.binary.symbolizer import ModuleNames, name_addresses
from tracer.capture.model.stacks import Frame
from tracer.errors import MemtraceError

_TIMEOUT_SECONDS = 30


class Renamer:
    """Gives a capture new frames, in place of those for which it finds a debug file."""

    def __init__(self, folders: Sequence[Path], *, debuginfod: bool) -> None:
        self._folders = folders
        self._servers = os.environ.get("DEBUGINFOD_URLS", "").split() if debuginfod else []
        if debuginfod and not self._servers:
            raise MemtraceError(
                "--debuginfod needs a server.", "Name your distribution's in DEBUGINFOD_URLS."
            )
        # The modules that had frames to name, and for which nothing was found.
        self.missing: set[str] = set()

    def __call__(self, frames: list[Frame]) -> dict[int, tuple[Frame, ...]]:
        """Returns new frames for some of these, by their index."""
        groups: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
        for index, frame in enumerate(frames):
            if (
                not frame.file
                and not frame.inlined
                and re.fullmatch("[0-9a-f]+", frame.build_id or "")
            ):
                groups[frame.build_id or "", frame.module, frame.folder].append(index)
        files = self._find({build_id for build_id, _, _ in groups})
        self.missing |= {module for build_id, module, _ in groups if build_id not in files}
        wanted = {
            ModuleNames(files[build_id], module, roots=(), folder=folder): indexes
            for (build_id, module, folder), indexes in groups.items()
            if build_id in files
        }
        addresses = {
            n: [(max(1, frames[i].offset), frames[i].exact) for i in at] for n, at in wanted.items()
        }
        return {
            index: chain
            for names, chains in name_addresses(addresses).items()
            for index, chain in zip(wanted[names], chains, strict=True)
            if chain[-1].function
        }

    def _find(self, build_ids: set[str]) -> dict[str, ElfFile]:
        found: dict[str, ElfFile] = {}
        for path in self._local_paths(build_ids):
            with contextlib.suppress(OSError, MalformedElf):
                elf = ElfFile(open_regular(str(path)), str(path))
                if elf.build_id in build_ids and (
                    has_dwarf(elf) or (elf.symbols and elf.build_id not in found)
                ):
                    found[elf.build_id] = elf
            if all(each in found and has_dwarf(found[each]) for each in build_ids):
                break
        for build_id in build_ids - found.keys():
            if downloaded := next(
                filter(None, (_download(each, build_id) for each in self._servers)), None
            ):
                found[build_id] = downloaded
        return found

    def _local_paths(self, build_ids: set[str]) -> Iterator[Path]:
        for folder in self._folders:
            yield from (folder / build_id_path(each) for each in build_ids)
        for folder in self._folders:
            for parent, _, names in os.walk(folder):
                yield from (Path(parent, name) for name in names)


def _download(server: str, build_id: str) -> ElfFile | None:
    url = f"{server.rstrip('/')}/buildid/{build_id}/debuginfo"
    with (
        contextlib.suppress(OSError, ValueError, http.client.HTTPException, MalformedElf),
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply,
    ):
        elf = ElfFile.from_bytes(reply.read(MAX_READ_BYTES), url)
        return elf if elf.build_id == build_id else None
    return None
