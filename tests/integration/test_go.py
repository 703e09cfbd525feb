"""A Go heap, read from outside, equals the program's own profile.

MEMTRACE_TEST_GO may list the `go` commands of more releases, separated by spaces.
"""

import os
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from harness import (
    Target,
    Tracer,
    build_go,
    functions,
    held_by,
    memtrace,
    output_of,
    report_of,
    stacks_with,
)
from witnesses import pprof_top

from tracer.binary.eh_frame import DAMAGE
from tracer.binary.elf import ElfFile
from tracer.binary.go_table import FunctionTable

RELEASES = ["go", *os.environ.get("MEMTRACE_TEST_GO", "").split()]
STRIPPED = ("-ldflags=-s -w",)


def flat_bytes(report):
    sizes = Counter()
    for stack in report["stacks"]:
        if stack["source"] == "go":
            sizes[stack["frames"][0]["function"]] += stack["bytes"]
    return sizes


def trace(program, folder):
    with (
        Target(program, folder) as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        report = tracer.report()
        assert target.finish() == 0
    return report


@pytest.mark.parametrize("flags", [(), STRIPPED, (*STRIPPED, "-buildmode=pie")], ids=str)
@pytest.mark.parametrize("go", RELEASES)
def test_figures_equal_the_programs_own(tmp_path, go, flags):
    report = trace(build_go(go, flags), tmp_path)
    own = {
        name: flat for name, (flat, _) in pprof_top(tmp_path / "heap.pb.gz").items() if flat > 2**20
    }
    assert {"main.(*Task).DeepCopy", "main.inlinedBuffer"} <= set(own)
    assert {name: flat_bytes(report)[name] for name in own} == pytest.approx(own, rel=0.01)

    stack = max(stacks_with(report, "main.inlinedBuffer"), key=lambda each: each["bytes"])
    assert functions(stack["frames"])[:3] == ["main.inlinedBuffer", "main.fillCache", "main.main"]
    first = stack["frames"][0]
    assert first["inlined"] is True
    assert Path(first["file"]).name == "main.go"
    assert first["line"] == 23
    assert stack["sampled"] is True
    growth = sum(each["growth_bytes"] for each in stacks_with(report, "main.(*Task).DeepCopy"))
    assert growth == pytest.approx(50_000 * 704, rel=0.5)


@pytest.mark.parametrize("flags", [(), ("-buildmode=pie", "-ldflags=-linkmode=external")], ids=str)
def test_the_c_heap_of_a_cgo_program(tmp_path, flags):
    report = trace(build_go(flags=flags, cgo=True), tmp_path)
    assert (
        held_by(report, "leak_in_c") == held_by(report, "main._Cfunc_leak_in_c") == (101_000, 101)
    )
    assert all(stack["complete"] for stack in stacks_with(report, "leak_in_c"))
    assert stacks_with(report, "x_cgo_mmap") == []
    assert {each["language"] for each in stacks_with(report, "leak_in_c")[0]["frames"]} == {
        "native",
        "go",
    }
    assert flat_bytes(report)["main.(*Task).DeepCopy"] > 50e6


def test_a_launched_program_is_read_as_it_exits(tmp_path):
    assert (
        flat_bytes(report_of("leaks", "--", build_go(), tmp_path))["main.(*Task).DeepCopy"] > 50e6
    )


def test_gos_own_profiles_open_in_both_forms(tmp_path):
    output_of(build_go(), tmp_path)
    own = {
        name: flat for name, (flat, _) in pprof_top(tmp_path / "heap.pb.gz").items() if flat > 2**20
    }
    for name in ("heap.pb.gz", "heap.txt"):
        sizes = flat_bytes(report_of("report", tmp_path / name))
        assert {name: sizes[name] for name in own} == pytest.approx(own, rel=0.001)
    assert report_of("diff", tmp_path / "heap.pb.gz", tmp_path / "heap.pb.gz")["stacks"] == []


@pytest.mark.parametrize("go", RELEASES)
def test_profiling_off_is_refused(go):
    program = build_go(go, STRIPPED, "./unprofiled")
    with Target(program) as target:
        for result in (
            memtrace("leaks", "-d", 1, "-p", target.pid),
            memtrace("leaks", "--", program),
        ):
            message = " ".join(result.stderr.split())
            assert result.returncode == 1
            assert "heap profiling is off" in message
            assert "rss --stacks" in message


@pytest.mark.parametrize("flags", [(), (*STRIPPED, "-buildmode=pie")], ids=str)
@pytest.mark.parametrize("go", RELEASES)
def test_page_faults_have_whole_go_stacks(go, flags):
    report = report_of("rss", "--stacks", "--", build_go(go, flags, "./unprofiled"))
    stack = report["stacks"][0]
    assert functions(stack["frames"])[-5:] == [
        "main.copyOf",
        "main.fill",
        "main.main",
        "runtime.main",
        "runtime.goexit",
    ]
    assert stack["complete"] is True
    assert stack["frames"][-5]["inlined"] is True
    assert held_by(report, "main.fill")[0] == pytest.approx(2**25, rel=0.15)


def test_a_damaged_table_raises_only_what_is_expected():
    table = ElfFile(os.open(build_go(package="./unprofiled"), os.O_RDONLY), "go").contents(
        ".gopclntab"
    )
    generator, named = random.Random(11), 0
    for _ in range(150):
        data = bytearray(table)
        for _ in range(generator.choice((1, 2000))):
            data[generator.randrange(generator.choice((80, len(data))))] = generator.randrange(256)
        try:
            damaged = FunctionTable(bytes(data))
            damaged.find("main.main")
            for function in islice(damaged.framings(), 100):
                list(function.depths), function.name()
            named += sum(
                bool(list(damaged.locate(at, lambda _, size: bytes(size))))
                for at in range(0, 400_000, 20_000)
            )
        except DAMAGE:
            pass
    assert named > 100
