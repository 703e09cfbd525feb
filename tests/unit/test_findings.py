"""From holders and accounts to findings."""

import random
from dataclasses import replace

import numpy as np
import pytest
from harness import ROOT, memtrace

from tracer.analysis.callers import caller_index
from tracer.analysis.checking import FailOn, has_findings
from tracer.analysis.diagnosis import diagnose
from tracer.analysis.diff import compare
from tracer.analysis.suppressions import parse_rules, suppress
from tracer.analysis.turnover import NewBlocks, replaced_in_walks
from tracer.analysis.wrappers import Use, find_wrappers
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.capture.model.heap import HeapActivity, HeapCapture, Holder, Source
from tracer.capture.model.processes import ProcessInfo
from tracer.capture.model.run import Host, Run
from tracer.capture.model.stacks import Frame, Stack
from tracer.process.proc.mappings import latest_of, parse_mappings
from tracer.render.report import text_report
from tracer.render.view import View

MB = 2**20


def stack(*names, module="daemon"):
    return Stack(tuple(Frame(name, module, 10 + at) for at, name in enumerate(names)))


def capture_of(*holders, seconds=10, untraced=()):
    pids = sorted({each.pid for each in (*holders, *untraced)})
    run = Run(0, seconds, Host("host", "", ""), tuple(ProcessInfo(pid, "daemon") for pid in pids))
    activity = tuple(HeapActivity(pid, (), 1, 1, 0) for pid in pids)
    return HeapCapture(run, holders, activity, untraced=untraced)


def lost(name, size, pid=1, **more):
    more = {"indirect_bytes": 0} | more
    return Holder(pid, stack(name, "main"), size, 10, lost_bytes=size, lost_count=10, **more)


def test_the_findings_have_every_lost_byte_once():
    generator = random.Random(16)
    for _ in range(200):
        holders = [
            lost(
                generator.choice("abcde"),
                size := generator.randint(1, 999),
                generator.randint(1, 3),
                lost_with=generator.randint(0, 4),
                indirect_bytes=generator.choice((0, size)),
            )
            for _ in range(generator.randint(1, 12))
        ]
        findings = diagnose(capture_of(*holders)).findings
        assert sum(each.bytes for each in findings) == sum(each.bytes for each in holders)
        assert [each.bytes for each in findings] == sorted(
            (e.bytes for e in findings), reverse=True
        )


def test_turnover_leaves_what_the_heap_has_really_gained():
    generator = np.random.default_rng(16)
    for _ in range(50):
        first = generator.integers(10, 200, 5000).astype(np.uint64) * 16 + 8
        replacing = generator.integers(10, 200, count := generator.integers(1000, 4000)) * 16 + 8
        leaked = np.full(generator.integers(300, 900), 9000 + 8)
        sizes = np.append(replacing, leaked).astype(np.uint64)
        groups = (np.arange(len(sizes)) >= count).astype(int)
        new = NewBlocks(
            groups, 2, sizes, sizes, np.ones(len(sizes)), np.zeros(len(sizes), bool), np.arange(2)
        )
        cache, leak = replaced_in_walks(new, first, np.append(first[count:], sizes))
        assert cache > 0.9
        assert leak == 0


def test_a_wrapper_has_callers_that_differ_in_size_and_in_fate():
    leak = Use(stack("get", "log", "main"), 100, 100, "lost", is_lost=True)
    assert find_wrappers([leak, Use(stack("get", "read", "main"), 900, 900)]) == {"get"}
    assert not find_wrappers([leak, Use(stack("get", "read", "main"), 100, 100)])
    assert not find_wrappers([leak, replace(leak, stack=stack("get", "b"), smallest=7, largest=9)])


def test_so_has_one_that_only_another_wrapper_calls():
    leak = Use(stack("inner", "outer", "log"), 100, 100, "lost")
    assert find_wrappers([leak, Use(stack("inner", "outer", "read"), 9, 9)]) == {"inner", "outer"}


@pytest.mark.parametrize(
    ("frames", "blamed"),
    [
        ([(None, "daemon"), ("serve", "daemon")], 1),
        ([(None, "daemon"), ("event_base_loop", "libevent.so.2")], 0),
        ([(None, "libx.so"), ("item_new", "libx.so"), ("cert_new", "libx.so"), ("f", "daemon")], 2),
        ([("_cgo_1f_Cfunc__Cmalloc", "d"), ("main._cgo_cmalloc", "d"), ("main.open", "d")], 2),
        ([("core::leak_here()", "daemon"), ("main", "daemon")], 0),
    ],
)
def test_the_frame_to_blame(frames, blamed):
    assert caller_index(Stack(tuple(Frame(*each, 1) for each in frames))) == blamed


def test_rusts_core_is_no_frame_to_blame():
    inner = Frame("core::iter::collect", "d", 1, symbol="_ZN4core4iter7collect17h0123456789abcdefE")
    assert caller_index(Stack((inner, Frame("daemon::serve", "d", 2)))) == 1


def test_fail_on_chooses_among_the_findings():
    growing = capture_of(Holder(1, stack("keep"), MB, 100, is_growing=True))
    assert not has_findings(growing)
    assert has_findings(growing, [FailOn.LOST, FailOn.GROWTH])
    assert not has_findings(capture_of(lost("once", 16)), [FailOn.GROWTH])


@pytest.mark.parametrize("options", [("--fail-on", "lost"), ("--check", "--fail-on", "all")])
def test_a_wrong_use_of_fail_on(options):
    assert memtrace("report", ROOT / "tests/samples/1-leaks.mtrace", *options).returncode == 2


def test_a_type_rule_hides_a_loss_with_its_parts_and_its_past():
    job = BlockType(TypeKind.CLASS, "Job")
    parts = lost("name", 500, lost_with=1, indirect_bytes=500)
    old = lost("make", 9 * MB, type=job, is_old=True, source=Source.CENSUS)
    capture = capture_of(lost("make", 100, lost_with=1, type=job), parts, untraced=(old,))
    assert diagnose(capture).findings[0].earlier_bytes == 9 * MB
    assert not diagnose(suppress(capture, parse_rules("type:Job", "rules"))).findings


def test_a_healthy_process_gets_a_few_lines():
    holders = [Holder(1, stack(f"f{n}"), 100, 1, lost_bytes=0, lost_count=0) for n in range(40)]
    assert len(text_report(capture_of(*holders), View()).splitlines()) <= 12


def test_a_short_trace_calls_nothing_steady():
    text = text_report(capture_of(Holder(1, stack("keep"), MB, 1), seconds=1), View())
    assert "steady" not in text.lower()


def test_two_different_functions_are_never_compared():
    old = capture_of(Holder(1, stack("load_cache", "main"), 1000, 10))
    new = capture_of(Holder(1, stack("open_log", "main"), 600, 6))
    changes = {each.caller.function: size for each, size in compare(old, new).by_caller()}
    assert changes == {"load_cache": -1000, "open_log": 600}


@pytest.mark.parametrize(("size", "share"), [(3 * MB, 0), (6 * MB, 1)])
def test_a_longer_trace_is_a_regression_only_at_a_higher_rate(size, share):
    old = capture_of(lost("leak", MB, is_growing=True))
    new = capture_of(lost("leak", size, is_growing=True), seconds=30)
    assert compare(old, new).share == pytest.approx(share, abs=0.01)


def test_a_mapping_that_the_kernel_lists_twice_counts_once():
    lines = ("1000-2000", "4000-5000", "4000-6000", "4000-7000", "7000-9000")
    assert latest_of(parse_mappings("".join(f"{e} rw-p 0 00:00 0\n" for e in lines))) == [0, 3, 4]


def test_a_loss_that_workers_inherit_counts_once():
    old = [lost("make", 9 * MB, pid, is_old=True, source=Source.CENSUS) for pid in (1, 2, 3)]
    (finding,) = diagnose(capture_of(untraced=tuple(old))).findings
    assert finding.bytes == 9 * MB


def test_turnover_is_no_change():
    old, new = (Holder(1, stack("put"), size, 9, replaced_bytes=size) for size in (MB, 3 * MB))
    assert compare(capture_of(old), capture_of(new)).total == 0
