"""Mapping and unmapping parts of ranges."""

import random

from tracer.abi import const, struct
from tracer.recording.blocks.ranges import Ranges


def test_ranges_equal_a_table_of_pages():
    generator = random.Random(8)
    ranges, pages = Ranges(), {}
    for now in range(1, 3000):
        start, size = generator.randrange(1, 200), generator.randint(1, 30)
        event = struct.range_event(called_at=now, returned_at=now)
        if generator.random() < 0.5:
            event.shape, event.start, event.size, event.origin = (
                const.SHAPE_MAP,
                start * 4096,
                size * 4096 - 1,
                now,
            )
            pages |= dict.fromkeys(range(start, start + size), now)
        else:
            event.shape, event.old_start, event.old_size = (
                const.SHAPE_UNMAP,
                start * 4096,
                size * 4096,
            )
            pages = {
                page: origin for page, origin in pages.items() if not start <= page < start + size
            }
        ranges.apply(event)
        assert {
            at // 4096: r.origin for r in ranges.all for at in range(r.start, r.end, 4096)
        } == pages
