"""What a scan has learned about every block, traced or not."""

import numpy as np

from tracer.analysis.reading import Survey
from tracer.arrays import Words, index_in
from tracer.memory.block_types.finder import Typed
from tracer.memory.glibc.chunks import header_inside
from tracer.memory.reachability.retention import Retention
from tracer.memory.reachability.root_names import RootNames
from tracer.memory.scan.scanner import Scanned


def survey_of(found: Scanned, typed: Typed, older: Words) -> Survey:
    """`older` has the blocks that glibc had handed out at the start of the trace."""
    nodes, graph = found.links.nodes, found.links.graph
    extents, is_lost = nodes.as_chunks(), (found.held_by == 0) & nodes.is_judged
    retention = Retention(graph, found.held_by, extents.sizes, RootNames(found.image))
    leaders, is_cycle = np.arange(len(extents), dtype=np.int32), np.zeros(len(extents), bool)
    is_unreached = found.held_by == 0
    leaders[is_unreached], is_cycle[is_unreached] = graph.losses(is_unreached)
    header = header_inside(extents.sizes).astype(np.uint64)
    return Survey(
        extents.starts + header,
        extents.sizes - header,
        index_in(older, extents.starts)[1] & ~nodes.is_recorded,
        is_lost & (not found.scan.doubts),
        np.where(is_unreached, leaders, retention.parents),
        is_cycle,
        retention.owners,
        retention.holders,
        typed.numbers,
        typed.types,
    )
