"""Finds the pieces of a main arena that is not one run of chunks.

That happens when the program calls sbrk itself, or when brk fails and glibc maps memory instead.
glibc keeps no list of the pieces, but ends each with a mark. A start is right if its chunks lead to
such a mark, or to the top chunk.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from tracer.arrays import Flags, Words, inside
from tracer.memory.glibc.arenas import FLAGS, MIN_CHUNK, Region
from tracer.memory.glibc.headers import PREVIOUS_IN_USE, is_fence, step_through
from tracer.process.image.image import ProcessImage
from tracer.process.image.memory import PAGE, PAGE_WORDS

_MOST_TRIES = 5000
# How far the next piece may lie after a mark, unless it starts a page.
GAP_BYTES = 2**20


def main_pieces(
    image: ProcessImage, base: int, top: int, others: Sequence[Region], room: int
) -> list[Region]:
    """Returns them in order. `others` are the regions of the threads' arenas."""
    memory = image.memory
    anonymous = [(each.start, each.end) for each in image.mappings if not each.inode]
    known = [(each.first - PAGE, each.end + PAGE) for each in others]
    pages = memory.pages[inside(memory.pages, anonymous) & ~inside(memory.pages, known)]
    starts = [base + -base % 16, *pages[_may_be_first(memory.first_words(pages, 2)[:, 1])].tolist()]
    heapq.heapify(starts)
    pieces: list[Region] = []
    for _ in range(_MOST_TRIES):
        while starts and pieces and starts[0] < pieces[-1].end + MIN_CHUNK:
            heapq.heappop(starts)
        if not starts:
            break
        if not (mapping := image.mapping_at(start := heapq.heappop(starts))):
            continue
        end = top if start <= top < mapping.end else mapping.end - MIN_CHUNK
        headers = step_through(memory, Region(start, end, has_top=False), room).addresses
        last = int(headers[-1]) if len(headers) else 0
        if last and (last == top or is_fence(memory, last)):
            pieces.append(Region(start, last, has_top=last == top))
            near = memory.pages[inside(memory.pages, [(last - PAGE, last + GAP_BYTES)])]
            rows, slots = np.nonzero(_may_be_first(memory.first_words(near, PAGE_WORDS)[:, 1::2]))
            for each in (near[rows] + 16 * slots.view(np.uint64))[:_MOST_TRIES].tolist():
                heapq.heappush(starts, each)
    return pieces


def _may_be_first(sizes: Words) -> Flags:
    return np.asarray(
        (sizes & np.uint64(FLAGS) == PREVIOUS_IN_USE) & (sizes > MIN_CHUNK) & (sizes < 2**40)
    )
