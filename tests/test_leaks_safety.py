"""The target comes to no harm, and tracing bounds its cost."""

import signal
from pathlib import Path

from harness import Target, Tracer, build, libc_code, wait_until

from tracer.heap.overhead import OverheadGuard
from tracer.target.process import Stat


def test_a_killed_tracer_leaves_the_code_as_it_was():
    with Target(build("pairs.c"), 16, 2, 500_000) as target:
        original = libc_code(target.pid)
        with Tracer("leaks", "-p", target.pid) as tracer:
            assert libc_code(target.pid) != original
            target.process.stdin.write("\n")
            target.process.stdin.flush()
            tracer.stop(signal.SIGKILL, status=-signal.SIGKILL)
        assert float(target.line()) > 0
        wait_until(lambda: libc_code(target.pid) == original)
        assert target.finish() == 0


def test_a_stopped_target_stays_stopped():
    with Target(build("family.c")) as target:
        target.process.send_signal(signal.SIGSTOP)
        folder = Path(f"/proc/{target.pid}")
        wait_until(lambda: Stat.read(folder).state == "T")
        with Tracer("leaks", "-p", target.pid) as tracer:
            assert "Saw no allocation" in tracer.stop()
        assert Stat.read(folder).state == "T"


def test_a_busy_target_is_let_go():
    with Target(build("pairs.c"), 16, 1, 10**12) as target:
        original = libc_code(target.pid)
        with Tracer("leaks", "-p", target.pid) as tracer:
            target.process.stdin.write("\n")
            target.process.stdin.flush()
            report = " ".join(tracer.wait().split())
        assert "Tracing stopped early" in report
        assert "--fast" in report
        assert libc_code(target.pid) == original


def first_trip(limit, share_at):
    guard, cost = OverheadGuard(limit), 0
    for tick in range(1, 200):
        cost += share_at(tick / 4) / 4
        if guard.share_if_tripped(tick / 4, cost):
            return tick / 4
    return None


def test_the_guard_waits_for_five_seconds_over_the_limit():
    assert 15 <= first_trip(0.5, lambda now: 0.8 if now > 10 else 0) <= 16
    assert first_trip(0.5, lambda now: 0.45) is None
    assert first_trip(0.5, lambda now: 2 if now % 10 < 3 else 0) is None
    assert first_trip(float("inf"), lambda now: 2) is None
