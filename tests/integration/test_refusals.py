"""What cannot be done gets one message, with its cause and its remedy."""

import pytest
from harness import MEMTRACE, NOBODY, Target, build, memtrace, output_of


def assert_refused(result, *phrases, status=1):
    assert result.returncode == status
    assert result.stdout == ""
    message = " ".join(result.stderr.split())
    assert "Traceback" not in message
    assert not any(line.startswith("Tracing") for line in result.stderr.splitlines())
    for phrase in phrases:
        assert phrase in message


def after_hiding(path, *arguments):
    script = f'mount -t tmpfs none {path} && exec "$@"'
    return output_of("unshare", "--mount", "sh", "-c", script, "-", *MEMTRACE, *arguments)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((), "Say what to trace"),
        (("-p", "abc"), "use -n"),
        (("-p", ""), "pidof"),
        (("1234",), "Give a target as -p PID"),
        (("-d", "soon", "--", "true"), "18h"),
        (("-z", "2k", "-Z", "1k", "--", "true"), "no block could match"),
        (("--max-overhead", "nan", "--", "true"), "off"),
        (("--wait", "--", "true"), "-n"),
    ],
)
def test_wrong_usage(arguments, phrase):
    assert_refused(memtrace("leaks", *arguments), phrase, status=2)


def test_no_such_process():
    assert_refused(memtrace("leaks", "-p", 2**22 + 1), "There is no process 4194305", "-n NAME")


def test_a_kernel_thread():
    assert_refused(memtrace("leaks", "-p", 2), "kernel thread")


def test_no_such_command():
    assert_refused(memtrace("leaks", "--", "no-such-command"), "Cannot run no-such-command", "PATH")


def test_no_such_object_or_prefix():
    with Target(build("family.c")) as target:
        assert_refused(memtrace("leaks", "-p", target.pid, "-O", "jemalloc"), "libc.so.6")
        assert_refused(memtrace("leaks", "-p", target.pid, "--symbols-prefix", "x_"), "x_malloc")


def test_a_command_that_cannot_be_traced_never_runs(tmp_path):
    assert_refused(memtrace("leaks", "-O", "none", "--", "touch", tmp_path / "ran"), "not mapped")
    assert not (tmp_path / "ran").exists()


def test_not_root():
    result = output_of(*NOBODY, *MEMTRACE, "leaks", "--", "true")
    assert_refused(result, "needs root", "sudo memtrace leaks -- true")


def test_a_missing_capability():
    result = output_of("setpriv", "--bounding-set=-sys_admin", *MEMTRACE, "leaks", "--", "true")
    assert_refused(result, "CAP_SYS_ADMIN", "--privileged")


def test_no_bcc():
    result = after_hiding("/usr/lib/python3/dist-packages/bcc", "leaks", "--", "true")
    assert_refused(result, "apt-get install python3-bpfcc")


def test_no_btf():
    assert_refused(after_hiding("/sys/kernel/btf", "leaks", "--", "true"), "CONFIG_DEBUG_INFO_BTF")


def test_doctor_fires_a_probe():
    result = memtrace("doctor")
    assert result.returncode == 0
    assert result.stdout.splitlines()[0] == "This host can be traced."
    assert "a probe fires" in result.stdout


def test_doctor_names_what_is_missing():
    result = after_hiding("/sys/kernel/btf", "doctor")
    assert result.returncode == 1
    assert "FAILED  The kernel has no BTF" in result.stdout
