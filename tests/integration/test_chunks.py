"""The walk of glibc's heap finds the blocks that the program has, so each is a node of the scan."""

import contextlib
import json

import numpy as np
import pytest
from harness import Target, Tracer, build, held_by, memtrace, report_of

from tracer.memory.glibc.chunks import NO_CHUNKS, walk_chunks
from tracer.memory.scan.live import live_image
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.memory import LiveMemory
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process
from tracer.recording.blocks.tables import HEAP_FILES
from tracer.recording.channel import KernelChannel

# For each thread: its cache and its table of thread-local storage. A static program has more.
MOST_OF_GLIBCS_OWN = 12


def listed_blocks(target):
    target.proceed("listing")
    return {tuple(map(int, line.split())) for line in iter(target.line, "done")}


def walk(process):
    with contextlib.closing(KernelChannel(HEAP_FILES)) as kernel:
        image = live_image(kernel, process)
    libc = next((each for each in image.objects if each.mapping.name == "libc.so.6"), None)
    chunks = walk_chunks(image, (libc or image.objects[0]).mapping.path)
    return set(zip(chunks.starts.tolist(), chunks.sizes.tolist(), strict=True)), chunks.is_complete


@pytest.mark.parametrize("flags", [(), ("-static", "-s")], ids=str)
def test_the_blocks_in_use_are_the_programs_own(flags):
    with Target(build("chunks.c", *flags)) as target:
        blocks = listed_blocks(target)
        found, is_complete = walk(Process(target.pid))
    # One with a mapping of its own starts at its header.
    expected = {
        (at - 16, size + -size % 4096) if size > 2**25 else (at, size) for at, size in blocks
    }
    assert is_complete
    assert expected - found == set()
    assert len(found - expected) <= MOST_OF_GLIBCS_OWN


@pytest.mark.parametrize("size", [0, 17, 2**40, 2**64 - 1])
def test_a_damaged_header_ends_the_walk_of_its_heap(size):
    with Target(build("chunks.c")) as target:
        blocks, process = listed_blocks(target), Process(target.pid)
        AddressSpace(process.folder).write_word(sorted(blocks)[500][0] - 8, size)
        found, is_complete = walk(process)
    assert not is_complete
    assert len(found & blocks) > len(blocks) / 2
    assert len(found - blocks) <= MOST_OF_GLIBCS_OWN


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [(("--fast",), 0.6, 1.4), (("-z", 900), 1, 1), (("-Z", 1000), 1, 1)],
    ids=str,
)
def test_lost_lists_of_which_only_some_links_are_recorded(options, least, most):
    report = report_of("leaks", *options, "--", build("lists.c"))
    assert least <= held_by(report, "lose_link", "lost_")[0] / 20_000_000 <= most
    assert held_by(report, "keep_link", "lost_") == (0, 0)
    assert not report["activity"][0]["scan"]["is_lower_bound"]
    assert memtrace("leaks", "--check", *options, "--", build("lists.c")).returncode == 3


def test_with_no_walk_the_headers_tell_of_no_live_block_that_it_is_free():
    with Target(build("chunks.c")) as target:
        process = Process(target.pid)
        addresses, sizes = np.array(sorted(listed_blocks(target)), np.uint64).T
        memory = LiveMemory(process, touched_pages(process, read_mappings(process)))
        # The program asked for a little less than it got.
        assert not NO_CHUNKS.have_freed(memory, addresses, sizes - np.uint64(16)).any()
        assert NO_CHUNKS.have_freed(memory, addresses, sizes + np.uint64(2**13)).all()


@pytest.mark.parametrize("limit", ["glibc.chunks.MAX_CHUNKS", "reachability.graph.MAX_POINTERS"])
def test_a_heap_that_is_too_large_to_link_gives_a_lower_bound(limit):
    package, module, name = limit.split(".")
    code = (
        f"from tracer.memory.{package} import {module}; {module}.{name} = 30_000; "
        "import tracer.__main__"
    )
    with Tracer("leaks", "--json", "--fast", "--", build("lists.c"), code=code) as tracer:
        report = json.loads(tracer.wait())
    assert report["activity"][0]["scan"]["is_lower_bound"]
    assert held_by(report, "keep_link", "lost_") == (0, 0)
