"""The gate's sampling and code, outside any target."""

import numpy as np
import pytest

from tracer.memory.allocators import functions
from tracer.memory.gate.entries import assign_entries, gate_code
from tracer.sampling import chance, sample_distances


def test_the_estimate_has_no_bias():
    generator, distances = np.random.default_rng(15), sample_distances(4096)
    for size in (16, 1000, 4096, 20_000):
        # After a sample, the next is as many blocks on as it takes to cover a new distance.
        gaps = np.ceil(generator.choice(distances, 200_000) / size)
        assert len(gaps) / chance(np.array(size), 4096) == pytest.approx(gaps.sum(), rel=0.01)


@pytest.mark.parametrize("extra", ["JEMALLOC", "TCMALLOC", "MIMALLOC"])
def test_the_gate_has_an_entry_for_each_function_of_an_allocator(extra):
    known = functions.STANDARD | functions.OPERATORS | getattr(functions, extra)
    gated = {
        address: (how, [name])
        for address, (name, how) in enumerate(known.items(), 2**40)
        if not how.copies_string and (name in functions.OPERATORS or not how.may_throw)
    }
    code = gate_code(entries := assign_entries(gated))
    for entry in entries:
        at = code.labels[f"real_{entry.label}"]
        assert code.content[at : at + 8] == entry.real.to_bytes(8, "little")
    assert len({entry.label for entry in entries}) == len(gated)
