"""The search for pointers, and what follows from them, beside plain versions of both."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tracer.capture.model.heap import Root, RootKind
from tracer.memory.reachability.extents import Extents
from tracer.memory.reachability.graph import Graph
from tracer.memory.reachability.retention import Retention
from tracer.process.image.memory import BATCH_PAGES, PAGE, PAGE_WORDS, CopiedMemory


@pytest.mark.parametrize("base", [0x5612_3456_7890, 0x7F12_FFFF_1230, 0x12_3456_7890])
def test_the_search_for_pointers_equals_a_plain_one(base):
    generator = random.Random(base)
    starts = [base + 4096 * at for at in range(50)] + [0x7E65_4321_1230]
    starts = np.array(sorted(starts), np.uint64)
    sizes = np.full(len(starts), 1000, np.uint64)
    content, planted = bytearray((BATCH_PAGES + 2) * PAGE), set()
    for at in (BATCH_PAGES * PAGE - 3, *range(5, len(content) - 2 * PAGE - 8, 997)):
        target, is_tagged = generator.randrange(len(starts)), generator.random() < 0.5
        offset = generator.randrange(32 if is_tagged and at % 8 else 1200)
        value = int(starts[target]) + offset | generator.getrandbits(17) * is_tagged << 47
        content[at : at + 8] = value.to_bytes(8, "little")
        planted |= {(PAGE + at, target)} if offset < 1000 else set()
    pages = np.arange(1, BATCH_PAGES + 3, dtype=np.uint64) * np.uint64(PAGE)
    memory = CopiedMemory(pages, np.frombuffer(content, np.uint64).reshape(-1, PAGE_WORDS))
    found = [
        Extents(starts, sizes, sizes, sizes == 0).pointers_in(*batch) for batch in memory.batches()
    ]
    pairs = (zip(each.addresses.tolist(), each.targets.tolist(), strict=True) for each in found)
    assert set().union(*pairs) == planted


def test_reachability_equals_a_plain_search():
    generator = random.Random(7)
    for _ in range(200):
        count = generator.randint(1, 40)
        edges = [(generator.randrange(-1, count), generator.randrange(count)) for _ in range(count)]
        graph = Graph(count)
        graph.add(np.full(count, 8, np.uint64), *np.array(edges, np.int32).T)

        def reached(starts, edges=edges):
            found = set(starts)
            while more := {target for source, target in edges if source in found} - found:
                found |= more
            return found

        lost = graph.reach() == 0
        assert set(np.flatnonzero(~lost)) == reached([-1]) - {-1}
        direct = set(np.flatnonzero(lost & ~graph.indirectly_lost(lost)))
        assert reached(direct) >= set(np.flatnonzero(lost))
        assert all(each not in reached(direct - {each}) for each in direct)


def test_what_is_retained_equals_what_is_lost_without_its_holder():
    generator = np.random.default_rng(15)
    for _ in range(200):
        count, holders = int(generator.integers(2, 40)), int(generator.integers(1, 5))
        sources, targets = generator.integers(count, size=(2, count), dtype=np.int32)
        rooted = generator.integers(count, size=holders, dtype=np.int32)
        addresses = np.arange(1, holders + 1, dtype=np.uint64) * np.uint64(4096)

        def graph_with(chosen):
            graph = Graph(count)  # noqa: B023
            graph.add(np.zeros(count, np.uint64), sources, targets)  # noqa: B023
            graph.add_roots(addresses[chosen], rooted[chosen])  # noqa: B023
            return graph

        graph = graph_with(np.ones(holders, bool))
        names = SimpleNamespace(
            variables=lambda found: (
                found,
                [Root(RootKind.GLOBAL, "m", str(each)) for each in found],
            )
        )
        retention = Retention(graph, graph.reach(), np.ones(count, np.uint64), names)
        for holder in range(holders):
            goes = (graph.reach() > 0) & (graph_with(np.arange(holders) != holder).reach() == 0)
            assert ((retention.owners == holder) & ~retention.is_shared).tolist() == goes.tolist()
