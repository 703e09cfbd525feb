"""Attaching works, or says why."""

import resource

import pytest
from harness import MEMTRACE, Running, Target, build, memtrace, output_of
from stress import attach_to_young_and_execing


def test_processes_that_are_young_or_keep_calling_exec():
    assert attach_to_young_and_execing(12, seed=1) == []


@pytest.mark.parametrize("options", [(), ("--fast",), ("-f",)], ids=str)
def test_a_process_that_execs_every_few_milliseconds(options):
    with Target(build("reexecs.c"), 3000) as target:
        result = memtrace("leaks", *options, "-d", 0.3, "-p", target.pid)
        assert result.returncode == 0, result.stderr
        target.proceed("alive")
    assert "called exec" in " ".join(result.stdout.split())


def test_a_loader_that_is_still_at_work(tmp_path):
    """It waits for a preloaded library, which is a FIFO, and so has no C library yet."""
    script = 'mkfifo "$0"; (sleep 1.2; : >"$0") & LD_PRELOAD="$0" exec "$@" 2>/dev/null'
    with Running(["sh", "-c", script, tmp_path / "slow.so", "sleep", 60]) as target:
        result = memtrace("leaks", "-d", 0.1, "-p", target.pid)
    assert result.returncode == 0, result.stderr
    assert "glibc in libc.so.6" in result.stdout


def with_descriptors(soft, hard, *arguments):
    return memtrace(
        *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    )


def test_a_low_descriptor_limit_is_raised_for_memtrace_alone():
    result = with_descriptors(20, 4096, "leaks", "--", "sh", "-c", "ulimit -n")
    assert result.returncode == 0
    assert result.stdout.split()[0] == "20"


@pytest.mark.parametrize("limit", [12, 24, 36, 44])
def test_a_limit_that_cannot_be_raised_is_named(limit):
    script = f'ulimit -n {limit}; exec setpriv --bounding-set=-sys_resource "$@"'
    with Target(build("family.c")) as target:
        result = output_of("sh", "-c", script, "-", *MEMTRACE, "leaks", "-d", 0.1, "-p", target.pid)
    assert result.returncode == 1
    assert "ulimit -n" in " ".join(result.stderr.split())
