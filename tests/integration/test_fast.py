"""Sampling, through the gate and in the kernel."""

import os
import signal
import sys
from pathlib import Path

import pytest
from harness import (
    PRELOADS,
    Running,
    Target,
    Tracer,
    build,
    held_by,
    libc_code,
    library,
    memtrace,
    output_of,
    report_of,
    stacks_with,
    trace_heap,
    wait_until,
)
from stress import attach_and_kill, gates

from tracer.binary.elf import ElfFile
from tracer.process.proc.loader import loaded_objects
from tracer.process.proc.process import Process, read_status
from tracer.process.ptrace.injection import fill_new_memfd

HOLDERS = ("small_and_large_in_turn", "by_new", "by_realloc", "loses", "plugin_work")
EXACT = 102_400_000


def plugin():
    return library("plugin.c", "libplugin.so")


def assert_estimates(report):
    """At 32 KiB the standard error is 1.8%, so a miss of 10% is no accident."""
    assert {name: held_by(report, name)[0] for name in HOLDERS} == pytest.approx(
        dict.fromkeys(HOLDERS, EXACT), rel=0.1
    )
    assert held_by(report, "by_new")[1] == pytest.approx(100_000, rel=0.1)
    assert held_by(report, "churns") == (0, 0)
    (stack,) = stacks_with(report, "by_new")
    assert stack["error_bytes"] / EXACT == pytest.approx(0.018, rel=0.1)
    assert stack["complete"] is True
    assert held_by(report, "by_new", "lost_") == (0, 0)
    # jemalloc's own records point at the first block of each slab of four.
    least = 0.6 if report["activity"][0]["scan"]["is_lower_bound"] else 0.9
    assert held_by(report, "loses", "lost_")[0] > least * EXACT


@pytest.mark.parametrize("preload", PRELOADS)
def test_estimates_through_the_gate(preload):
    environment = os.environ | {"LD_PRELOAD": PRELOADS[preload]}
    assert_estimates(
        trace_heap(
            build("sampled.cpp", "-Wl,-z,now"),
            plugin(),
            options=("--fast", "--sample", "32k"),
            env=environment,
        )
    )


def test_estimates_for_a_launched_command_with_lazy_binding():
    program = build("sampled.cpp", "-no-pie", "-Wl,-z,lazy")
    assert_estimates(
        report_of("leaks", "--fast", "--sample", "32k", "--", "env", program, plugin())
    )


def test_a_slot_whose_relocation_marks_its_stub_is_found():
    content = bytearray(build("family.c").read_bytes())
    plain = ElfFile.from_bytes(bytes(content), "plain")
    table = plain.section(".rela.plt")
    for addend in range(table.offset + 16, table.offset + table.size, 24):
        content[addend] = 0x20
    assert "malloc" in plain.imports.values()
    assert ElfFile.from_bytes(bytes(content), "marked").imports == plain.imports


def test_estimates_in_the_kernel():
    options = ("--sample", "32k", "--max-overhead", "off")
    assert_estimates(trace_heap(build("sampled.cpp"), plugin(), options=options))


@pytest.mark.parametrize("options", [(), ("--no-scan",)], ids=str)
def test_a_free_that_goes_around_the_gate_is_no_leak(options):
    report = trace_heap(build("sampled.cpp"), plugin(), "bypass", options=("--fast", *options))
    assert held_by(report, "churns") == (0, 0)
    assert held_by(report, "by_new")[0] > EXACT / 2


def test_under_another_allocator_such_a_free_rules_out_lost():
    environment = os.environ | {"LD_PRELOAD": PRELOADS["jemalloc"]}
    report = trace_heap(
        build("sampled.cpp"), plugin(), "bypass", options=("--fast",), env=environment
    )
    assert {stack["lost_bytes"] for stack in report["stacks"]} == {None}
    assert "around the gate" in report["activity"][0]["not_scanned"]


def table_contents(pid):
    process = Process(pid)
    return {
        (each.mapping.name, name): process.read_word(each.bias + address)
        for each in loaded_objects(process)
        for address, name in each.elf.imports.items()
        if name in ("malloc", "free") and each.mapping.name != "libc.so.6"
    }


def descriptors_of(pid):
    return sorted(Path(f"/proc/{pid}/fd").iterdir())


def test_the_slots_are_restored_and_a_second_tracer_is_refused():
    with Target(build("family.c", "-Wl,-z,now")) as target:
        before, descriptors = table_contents(target.pid), descriptors_of(target.pid)
        with Tracer("leaks", "--fast", "-p", target.pid) as tracer:
            assert table_contents(target.pid) != before
            second = memtrace("leaks", "--fast", "-p", target.pid)
            assert second.returncode == 1
            assert "Another memtrace" in second.stderr
            tracer.stop()
        assert table_contents(target.pid) == before
        assert descriptors_of(target.pid) == descriptors
        target.proceed("done")


def test_refusals_touch_nothing():
    with (
        Target(build("family.c", "-static")) as static,
        Target(build("lifecycle.c"), "seccomp") as confined,
        Target(build("family.c")) as debugged,
        Running(["strace", "-qq", "-o", "/dev/null", "-p", debugged.pid]),
    ):
        wait_until(lambda: read_status(Path(f"/proc/{debugged.pid}"))["TracerPid"] != "0")
        for target, cause in (
            (static, "statically"),
            (confined, "seccomp"),
            (debugged, "debugger"),
        ):
            result = memtrace("leaks", "--fast", "-p", target.pid)
            assert result.returncode == 1
            assert cause in result.stderr
            assert "--sample" in result.stderr
            assert gates(target.pid) == 0
            assert (
                memtrace("leaks", "--sample", "256k", "-d", 0.1, "-p", target.pid).returncode == 0
            )


@pytest.mark.parametrize("preload", [PRELOADS["glibc"], PRELOADS["jemalloc"]])
def test_a_target_outlives_tracers_that_are_killed(preload):
    with Target(build("busy.cpp"), plugin(), env=os.environ | {"LD_PRELOAD": preload}) as target:
        attach_and_kill(target.pid, 12, 14, lambda: target.proceed("alive"))
        assert target.finish() == 0


# Kills memtrace and its supervisor after so many ptrace requests, which is inside the pause.
DIE_IN_THE_PAUSE = """
import os, sys
from tracer.cli.main import main
from tracer.process.ptrace.tracee import Tracee
request, left = Tracee.request, iter(range(int(sys.argv.pop(1))))
def counted(*arguments):
    request(*arguments)
    if next(left, None) is None:
        os.kill(os.getppid(), 9), os.kill(os.getpid(), 9)
Tracee.request = counted
main()
"""
SLEEPER = """
import ctypes, select, time
print("ready")
results = set()
while not select.select([0], [], [], 0)[0]:
    start = time.time()
    results.add((ctypes.CDLL(None).usleep(1500000), 1.5 <= time.time() - start < 1.8))
print(results)
"""


@pytest.mark.parametrize("requests", [0, 2, 4, 5, 6, 9, 14, 19, 24, 29, 999])
def test_a_death_at_each_step_of_the_injection(requests):
    with (
        Target(build("busy.cpp"), plugin()) as busy,
        Target(sys.executable, "-uc", SLEEPER) as sleeper,
    ):
        for target in (sleeper, busy):
            command = (
                sys.executable,
                "-c",
                DIE_IN_THE_PAUSE,
                requests,
                "leaks",
                "--fast",
                "--no-scan",
                "-d",
                0.01,
                "-p",
                target.pid,
            )
            assert output_of(*command).returncode == (0 if requests == 999 else -signal.SIGKILL)
        busy.proceed("alive")
        assert sleeper.proceed() == "{(0, True)}"
        assert busy.finish() == 0


@pytest.mark.parametrize("flags", [(), ("-fno-plt",), ("-no-pie", "-fno-pie")], ids=str)
def test_a_saved_pointer_to_free_still_equals_free(flags):
    with Target(build("saved_free.c", *flags)) as target:
        original = libc_code(target.pid)
        with Tracer(
            "leaks", "--json", "--fast", "--sample", 1, "-o", 0, "-p", target.pid
        ) as tracer:
            target.proceed("done")
            report = tracer.report()
        assert libc_code(target.pid) == original
        target.proceed("equal")
    assert held_by(report, "call_directly")[1] == pytest.approx(1009, abs=1)


def test_so_does_one_in_code_of_the_large_model():
    with (
        Target(build("saved_free.c", "-mcmodel=large", "-fPIC")) as target,
        Tracer("leaks", "--fast", "-p", target.pid) as tracer,
    ):
        target.proceed("done")
        tracer.stop()
        target.proceed("equal")


NAMESAKE = """
import ctypes, mmap, os
file = os.open("/memfd:memtrace-gate", os.O_RDONLY)
ctypes.CDLL(None).mmap(None, 2**15, mmap.PROT_READ, mmap.MAP_PRIVATE, file, 0)
print("ready", flush=True)
input()
"""


def test_a_file_that_only_has_the_gates_name_is_not_written(tmp_path):
    """The target maps a file of the host's, which it may only read, under that name."""
    precious = tmp_path / "precious"
    precious.touch()
    script = """
        mount -t tmpfs none "$0" && cd "$0" && touch memfd:memtrace-gate
        mount --bind "$1" memfd:memtrace-gate && mkdir usr old && mount --rbind /usr usr
        ln -s usr/lib usr/lib64 . && pivot_root . old && exec /usr/bin/python3 -c "$2"
    """
    (tmp_path / "root").mkdir()
    command = ("unshare", "--mount", "sh", "-ec", script, tmp_path / "root", precious, NAMESAKE)
    with Target(*command) as target:
        assert " /memfd:memtrace-gate\n" in Path(f"/proc/{target.pid}/maps").read_text()
        assert memtrace("leaks", "--fast", "-d", 0.1, "-p", target.pid).returncode == 0
    assert precious.read_bytes() == b""


def test_only_a_new_memfd_is_filled(tmp_path):
    (tmp_path / "memfd:memtrace-gate").touch()
    fill_new_memfd(tmp_path / "memfd:memtrace-gate", b"code")
    assert (tmp_path / "memfd:memtrace-gate").read_bytes() == b""
