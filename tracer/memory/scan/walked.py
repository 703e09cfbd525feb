"""The blocks of a census: all that glibc has handed out."""

import re
from collections.abc import Callable
from dataclasses import replace

from tracer.arrays import Flags, Words
from tracer.memory.block_types.finder import Typed, TypeFinder
from tracer.memory.glibc.arenas import Arenas, likely_regions
from tracer.memory.glibc.chunks import NO_CHUNKS, Chunks, walk_chunks, walk_regions
from tracer.memory.glibc.free_lists import look_listed
from tracer.memory.reachability.extents import Extents, Pointers
from tracer.memory.reachability.first_pass import Links, Observer, link_nodes
from tracer.memory.reachability.nodes import Nodes
from tracer.memory.room import room_for
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import Checkpoint

MAX_CHUNKS, _BYTES_A_CHUNK = 500_000_000, 64
_LIBC = re.compile(r"libc(\.so\.6|-2\.\d+\.so).*")


class TooManyBlocks(Exception):
    """A census of them would take more memory than memtrace may use."""


def find_glibc(image: ProcessImage) -> str | None:
    """Returns the path of the file whose allocator has arenas: the library, or a static program."""
    libraries = [each.path for each in image.mappings if _LIBC.fullmatch(each.name)]
    programs = [each.mapping.path for each in image.objects[:1]]
    first = [each.path for each in image.mappings if each.inode][:1]
    paths = dict.fromkeys([*libraries[:20], *programs, *first])
    return next((path for path in paths if Arenas(image, path)), None)


def link_and_type(
    image: ProcessImage, observe: Observer, nodes: Nodes, chunks: Chunks
) -> tuple[Links, Typed]:
    """Makes the first pass, and learns the blocks' types on the way."""
    finder = TypeFinder(image, nodes.as_chunks(), chunks.walked)

    def observe_both(pages: Words, rows: Words, found: Pointers) -> None:
        observe(pages, rows, found)
        finder.observe(pages, rows, found)

    links = link_nodes(image.memory, nodes, chunks, observe_both)
    return links, finder.finish(links.graph)


class WalkedBlocks:
    """Gives a scan every block in use, and learns their types as it passes."""

    def __init__(self, glibc: str | None, before_walk: Callable[[], None] = lambda: None) -> None:
        """With no path for `glibc`, it walks whatever looks like a heap."""
        self._glibc = glibc
        self._before_walk = before_walk
        self._room = room_for(MAX_CHUNKS, _BYTES_A_CHUNK)
        # As of the first pass.
        self.chunks = NO_CHUNKS
        self.typed: Typed | None = None

    def link(
        self, image: ProcessImage, before: int, checkpoint: Checkpoint, observe: Observer
    ) -> Links:
        self._before_walk()
        self.chunks = self.walk(image)
        if self.chunks.is_too_large:
            raise TooManyBlocks
        links, self.typed = link_and_type(image, observe, Nodes.of_chunks(self.chunks), self.chunks)
        return links

    def walk(self, image: ProcessImage) -> Chunks:
        if not self._glibc:
            chunks = walk_regions(image.memory, likely_regions(image), self._room)
            return replace(chunks, is_complete=False, damage=())
        chunks = walk_chunks(image, self._glibc, self._room)
        # A word that a core lacks is not wrong.
        return replace(
            chunks, damage=tuple(d for d in chunks.damage if image.memory.read(d.address, 8))
        )

    def may_be_free(self, image: ProcessImage, extents: Extents) -> Flags:
        return look_listed(image.memory, extents.starts, extents.usable, len(self.chunks.tops))

    def still_held(self, image: ProcessImage, nodes: Nodes, chosen: Flags) -> Flags:
        extents = nodes.extents
        return self.walk(image).has_same(extents.starts[chosen], extents.usable[chosen])
