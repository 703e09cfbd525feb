"""Each phrase that format 1 stored becomes an enum, which is told in the same words."""

import gzip
import json

import pytest
from harness import ROOT

from tracer.capture.format.opening import open_capture
from tracer.render.caveat_words import describe_caveat
from tracer.render.words import describe_allocators, describe_ending, describe_root


def opened_with(tmp_path, members, name, phrase):
    """Opens the sample of `leaks`, with a phrase in the first object of a list."""
    content = gzip.decompress((ROOT / "tests/samples/1-leaks.mtrace").read_bytes())
    header, tables = map(json.loads, content.splitlines())
    members(tables["capture"])[0][name] = phrase
    body = json.dumps(tables).encode()
    first_line = json.dumps(header | {"bytes": len(body)}).encode()
    (tmp_path / "old").write_bytes(gzip.compress(first_line + b"\n" + body))
    return open_capture(tmp_path / "old")


@pytest.mark.parametrize(
    "phrase",
    [
        "a register",
        "epoll or a timer, in the kernel",
        "the global operator in queue in lib, v2.so",
        "a global at +0x4040 in daemon",
        "the stack of thread 812",
        "a thread-local variable of thread 812",
        "a mapping of data.db",
        "memory from before the trace, or not from the allocator",
    ],
)
def test_roots(tmp_path, phrase):
    capture = opened_with(tmp_path, lambda each: each["holders"], "held_by", phrase)
    assert describe_root(capture.holders[0].held_by) == phrase


@pytest.mark.parametrize(
    "phrase",
    [
        "jemalloc in lib, v2.so, a pool in daemon",
        "Go's heap profile (as of its last collection, sampled every 512.0 KiB), glibc in a.out",
    ],
)
def test_allocators(tmp_path, phrase):
    capture = opened_with(tmp_path, lambda each: each["activity"], "allocator", phrase)
    assert describe_allocators(capture.activity[0].allocators) == phrase


@pytest.mark.parametrize("phrase", ["exited", "exited with status 3", "was killed by SIGSEGV"])
def test_endings(tmp_path, phrase):
    capture = opened_with(tmp_path, lambda each: each["run"]["processes"], "ending", phrase)
    assert describe_ending(capture.run.processes[0].ending) == phrase


def test_a_reason_is_kept_word_for_word(tmp_path):
    capture = opened_with(tmp_path, lambda each: each["activity"], "not_scanned", "of {braces}")
    assert describe_caveat(capture.activity[0].not_scanned) == "of {braces}"
