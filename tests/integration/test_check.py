"""--check exits with 0 only when it has checked."""

import pytest
from harness import Target, Tracer, build, memtrace


def assert_unchecked(errors, reason):
    message = " ".join(errors.split())
    assert "Not checked, because" in message
    assert reason in message


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda: ("leaks", "--no-scan", "--", build("lost.c")), "--no-scan"),
        (lambda: ("leaks", "--", "sh", "-c", f"{build('lost.c')}; true"), "ran untraced"),
        (lambda: ("leaks", "--", build("grower.c"), 0.05, "exec"), "called exec"),
        (lambda: ("syscalls", "-c", "--", "sh", "-c", "/bin/true; true"), "ran untraced"),
        (lambda: ("rss", "--", "sleep", 0.1), "cannot tell growth"),
        (lambda: ("rss", "--", "sh", "-c", "sleep 1; true"), "were not watched"),
    ],
)
def test_a_launched_command_that_was_not_checked(arguments, reason):
    command, *rest = arguments()
    result = memtrace(command, "--check", *rest)
    assert result.returncode == 1
    assert_unchecked(result.stderr, reason)


def test_a_wrapper_is_checked_when_its_child_is_followed():
    assert memtrace("leaks", "--check", "-f", "--", "sh", "-c", "/bin/true; true").returncode == 0
    script = f"{build('lost.c')}; true"
    assert memtrace("leaks", "--check", "-f", "--", "sh", "-c", script).returncode == 3


def test_a_target_that_was_killed():
    with (
        Target(build("grower.c"), 0.1, "kill") as target,
        Tracer("leaks", "--check", "-p", target.pid) as tracer,
    ):
        target.proceed()
        tracer.wait(status=1)
    assert_unchecked(tracer.errors, "it has exited")


def test_a_loss_that_is_too_young_to_be_shown():
    with (
        Target(build("lost.c")) as target,
        Tracer("leaks", "--check", "--older", 60_000, "-p", target.pid) as tracer,
    ):
        target.proceed()
        report = " ".join(tracer.stop(status=1).split())
    assert "which --older leaves out" in report
    assert "Nothing" not in report
    assert_unchecked(tracer.errors, "too young")


@pytest.mark.parametrize("older", [100, 60_000])
def test_a_suppressed_leak_that_goes_on_passes(tmp_path, older):
    (rules := tmp_path / "rules").write_text("leak:handle\n")
    with Target(build("grower.c"), 30, "kill") as target:
        print(file=target.process.stdin, flush=True)
        options = ("--check", "--suppress", rules, "-o", older, "-d", 0.5)
        assert memtrace("leaks", *options, "-p", target.pid).returncode == 0


def test_a_parent_that_only_forks_is_judged_by_its_children():
    result = memtrace("leaks", "--check", "-f", "--", build("under_ptrace.c"), "waits")
    assert result.returncode == 0
    assert "1 child ended with no loss" in " ".join(result.stdout.split())


def test_a_running_wrapper_whose_child_is_older_than_the_trace():
    with Target("sh", "-c", f"{build('lost.c')}; true") as wrapper:
        result = memtrace("leaks", "--check", "-d", 0.1, "-p", wrapper.pid)
        with Tracer("leaks", "--check", "-f", "-o", 0, "-p", wrapper.pid) as tracer:
            wrapper.proceed()
            tracer.stop(status=3)
    assert result.returncode == 1
    assert_unchecked(result.stderr, "1 child from before the trace")
