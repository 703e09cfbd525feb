"""Pages that the process itself may not read or write.

These matter most under proc_mem.force_override=ptrace, which scripts/test-systems boots with.
"""

import contextlib
import errno

import pytest
from harness import Target, Tracer, build, held_by, trace_heap, wait_until

from tracer.capture.model.run import Host, Run
from tracer.commands.leaks.investigation import HeapInvestigation
from tracer.commands.leaks.options import HeapOptions
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Process, any_thread_has
from tracer.process.ptrace.supervisor import PtraceSupervisor
from tracer.render.caveat_words import describe_caveat

UNLIMITED = ("--max-overhead", "off")
# Under emulation, mapping the gate takes longer than a pause may.
PATIENT = "import tracer.memory.gate.mapping as m; m._STOP_SECONDS = 0.9; import tracer.__main__"


@pytest.mark.parametrize(
    "way", ["protected", "pipe", "stream", "io_uring-poll", "io_uring-buffers"]
)
def test_a_pointer_that_the_process_cannot_read_keeps_its_block(way):
    report = trace_heap(build("hidden.c"), way, options=UNLIMITED)
    assert held_by(report, "kept", "lost_") == (0, 0)
    assert held_by(report, "lose", "lost_") == (2100, 7)


def test_fast_changes_a_read_only_table_and_lets_the_process_go():
    with (
        Target(build("strings.c", "-fno-builtin", "-Wl,-z,now")) as target,
        Tracer(
            "leaks",
            "--json",
            "--fast",
            "--sample",
            1,
            "-o",
            0,
            *UNLIMITED,
            "-p",
            target.pid,
            code=PATIENT,
        ) as tracer,
    ):
        wait_until(lambda: not any_thread_has(Process(target.pid), "TracerPid"))
        target.proceed("done")
        report = tracer.report()
        assert target.finish() == 0
    assert held_by(report, "whole")[1] == 101
    assert report["activity"][0]["unseen"] == []
    assert report["notes"] == []


def test_a_write_that_fails_is_reported(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, "refused")

    monkeypatch.setattr("tracer.memory.gate.mapping._STOP_SECONDS", 0.9)
    options = HeapOptions(fast=True, sample=4096)
    with (
        Target(build("family.c", "-Wl,-z,now")) as target,
        contextlib.closing(HeapInvestigation(options)) as tracing,
    ):
        tracing.add(Process(target.pid))
        monkeypatch.setattr(AddressSpace, "write", refuse)
        monkeypatch.setattr(PtraceSupervisor, "replace", refuse)
        tracing.start()
        (activity,) = tracing.capture(Run(0, 1, Host("", "", ""), ())).activity
    (unseen,) = activity.unseen
    assert describe_caveat(unseen) == "--fast misses calls in family, libc.so.6 (use --sample)"
