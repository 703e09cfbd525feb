"""A capture that would be too large loses what matters least, and counts it."""

from dataclasses import replace

from harness import (
    ROOT,
)

from tracer.capture.format import file
from tracer.capture.format.opening import open_capture
from tracer.capture.model.heap import Block
from tracer.render.caveat_words import describe_caveat


def sample(command):
    return open_capture(ROOT / f"tests/samples/1-{command}.mtrace")


def saved_within(limit, capture, path, monkeypatch):
    monkeypatch.setattr(file, "MAX_BYTES", limit)
    path.write_bytes(file.to_bytes(capture))
    return open_capture(path)


def test_calls_that_do_not_fit_are_counted(tmp_path, monkeypatch):
    whole = sample("syscalls")
    whole = replace(whole, calls=whole.calls * 300, calls_not_kept=7)
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert 500 < len(kept.calls) < len(whole.calls)
    assert len(kept.calls) + kept.calls_not_kept == len(whole.calls) + 7
    assert kept.totals == whole.totals


def test_listed_blocks_go_before_any_stack(tmp_path, monkeypatch):
    whole = sample("leaks")
    blocks = tuple(Block(address, 8, 1) for address in range(2000))
    whole = replace(whole, holders=tuple(replace(each, blocks=blocks) for each in whole.holders))
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert sum(each.bytes for each in kept.holders) == sum(each.bytes for each in whole.holders)
    missing = 2000 * len(whole.holders) - sum(len(each.blocks) for each in kept.holders)
    assert f"addresses of {missing:,} blocks" in describe_caveat(kept.run.notes[-1])


def test_the_stacks_that_matter_least_go_next(tmp_path, monkeypatch):
    whole = sample("leaks")
    steady = replace(whole.holders[0], lost_count=0, lost_bytes=0, blocks=(), is_growing=False)
    whole = replace(whole, holders=(*[steady] * 5000, *whole.holders))
    kept = saved_within(100_000, whole, tmp_path / "saved", monkeypatch)
    assert len(kept.holders) + kept.run.dropped.stacks == len(whole.holders) > len(kept.holders)
    lost = [each for each in whole.holders if each.lost_count]
    assert lost
    assert all(each in kept.holders for each in lost)
