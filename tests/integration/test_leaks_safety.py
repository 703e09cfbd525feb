"""The target comes to no harm."""

import signal
from pathlib import Path

from harness import Target, Tracer, build, libc_code, wait_until

from tracer.process.proc.process import Stat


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
