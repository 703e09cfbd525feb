"""Decoded calls agree with strace's."""

import json
import re
import subprocess
from collections import Counter

import pytest
from harness import (
    MEMTRACE,
    PRIVATE_NETWORK,
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    functions,
    memtrace,
    output_of,
    report_of,
    words,
)

from tracer.recording.syscalls.table import PROTOTYPES

# Where strace decodes more than memtrace does, only the name and the result are compared.
PARTLY_DECODED = {"ioctl", "getrandom", "statx", "statfs", "fstatfs", "uname", "sysinfo", "clone"}
PARTLY_DECODED |= {
    "getgroups",
    "futex",
    "prctl",
    "sched_getaffinity",
    "rt_sigreturn",
    "sigaltstack",
    "lgetxattr",
    "llistxattr",
    "getxattr",
}
RETURNS_A_PID = {"clone", "vfork", "wait4", "getpid", "getppid", "set_tid_address", "getpgrp"}


def normal_form(line):
    """Leaves out what differs between two runs, and what only one tool prints."""
    name = line.partition("(")[0]
    line = re.sub(r"<(?:[^<>]|->)*>(?=[,)\]]|$)| /\*.*?\*/|(?<=[A-Z]) \([A-Z][^)]*\)$", "", line)
    line = re.sub(r"\) += ", ") = ", re.sub(r"0x[0-9a-f]{9,}", "ADDRESS", line))
    # A newer strace prints epoll's data as one number.
    line = re.sub(r"data=\{u32=\d+, u64=(\d+)}", lambda found: f"data={int(found[1]):#x}", line)
    call, _, result = line.rpartition(" = ")
    if name in ("read", "write", "pread64", "sendto", "recvfrom"):
        call = re.sub(r'"(?:[^"\\]|\\.)*"(\.\.\.)?|ADDRESS', "...", call)
    if name == "execve":
        call = call.rpartition(", ")[0]
    if name in PARTLY_DECODED or name not in PROTOTYPES:
        call = name
    return call, "PID" if name in RETURNS_A_PID and result.isdigit() else result


@pytest.mark.parametrize(
    "command",
    [
        lambda folder: [build("calls.c"), folder],
        lambda _: ["ls", "-l", "/etc/passwd", "/missing"],
        lambda _: ["gzip", "-c", "/etc/passwd"],
        lambda _: ["find", "/usr/share/doc/gdb", "-name", "copyright"],
    ],
    ids=["every kind", "ls", "gzip", "find"],
)
def test_calls_equal_straces(tmp_path, command):
    log, (theirs, ours) = tmp_path / "log", (tmp_path / name for name in "ab")
    theirs.mkdir()
    ours.mkdir()
    strace = [*PRIVATE_NETWORK, "strace", "-s99", "-qq", "-o", log, *command(theirs)]
    subprocess.run(words(*strace), capture_output=True)
    tracing = [*PRIVATE_NETWORK, *MEMTRACE, "syscalls", "--json", "--", *command(ours)]
    report = json.loads(subprocess.run(words(*tracing), capture_output=True).stdout)
    expected = log.read_text().replace(str(theirs), str(ours)).splitlines()[1:]
    found = [call["text"] for call in report["calls"]]
    assert [normal_form(line) for line in found if line[0] not in "+-"] == [
        normal_form(line) for line in expected if line[0] not in "+-"
    ]
    assert len(expected) > 30
    assert_nothing_dropped(report)


def stream(tmp_path, *options):
    command = [*PRIVATE_NETWORK, *MEMTRACE, "syscalls", *options, "--", build("calls.c"), tmp_path]
    return output_of(*command).stdout


def test_descriptors_are_resolved_and_payloads_hidden(tmp_path):
    text = stream(tmp_path, "-f")
    assert re.search(r"getpeername\(\d+<TCP 127.0.0.1:\d+ -> 127.0.0.1:389 ldap>", text)
    assert re.search(r"pipe2\(\[\d+<pipe:\[(\d+)\]>, \d+<pipe:\[\1\]>\]", text)
    assert f'write(3<{tmp_path}/a \\"b\\"\\n\\303\\251>, ..., 7) = 7' in text
    for line in (
        'execve("/bin/sh", [/* 3 arguments */], ...) = 0',
        "+++ exited with 3 +++",
        "syscall_0x3e7(0x1, 0x2, 0x3, 0x4, 0x5, 0x6) = -1 ENOSYS",
        "<anon_inode:[eventfd]>",
        '<UNIX @"abstract">',
    ):
        assert line in text
    assert "hunter2" not in text
    assert "exit 3" not in stream(tmp_path)


def test_payloads_on_request(tmp_path):
    text = stream(tmp_path, "--payloads", "-f", "-e", "sendto,execve")
    assert '"hunter2", 7, MSG_NOSIGNAL' in text
    assert 'execve("/bin/sh", ["sh", "-c", "exit 3"], ...) = 0' in text


def names_in(text):
    return set(re.findall(r"^[\d:.]+ \d+ +(\w+)\(", text, re.MULTILINE))


def test_filters(tmp_path):
    assert names_in(stream(tmp_path, "-e", "trace=listen,%memory", "-e", "!brk,mmap")) == {
        *("listen", "mprotect", "munmap", "mremap", "madvise")
    }
    assert names_in(stream(tmp_path, "--failed", "-e", "desc")) == {"close", "read"}


def test_an_unknown_call_is_wrong_usage():
    result = memtrace("syscalls", "-e", "opnat", "--", "true")
    assert result.returncode == 2
    assert "Near names: openat" in result.stderr


def test_stacks_and_a_descriptor_closed_twice(tmp_path):
    command = [*PRIVATE_NETWORK, build("calls.c"), tmp_path]
    report = report_of("syscalls", "-k", "-e", "close,listen", "--", *command)
    (listen,) = (call for call in report["calls"] if call["text"].startswith("listen"))
    assert functions(listen["frames"])[:3] == ["listen", "use_sockets", "main"]
    (twice,) = report["double_closes"]
    assert twice["descriptors"] == [3]
    assert twice["count"] == 13
    first, second = (functions(twice[key]) for key in ("first_frames", "second_frames"))
    assert first[first.index("close") + 1 :][:2] == ["close_connection", "finish_job"]
    assert second[second.index("close") + 1 :][:2] == ["finish_job", "main"]


def test_the_summary_equals_straces(tmp_path):
    command = ("sh", "-c", "for i in 1 2 3; do ls /etc /missing; done")
    output_of("strace", "-f", "-c", "-U", "name,calls,errors", "-o", tmp_path / "log", *command)
    rows = [line.split() for line in (tmp_path / "log").read_text().splitlines()[2:-2]]
    calls, errors = Counter(), Counter()
    for total in report_of("syscalls", "-f", "-c", "--", *command)["summary"]:
        calls[total["name"]] += total["count"]
        errors[total["name"]] += total["count"] * bool(total["error"])
    # strace sees the command's own exec, and does not count the calls that never return.
    calls["execve"] += 1
    del calls["exit_group"]
    assert calls == {row[0]: int(row[1]) for row in rows}
    assert +errors == {row[0]: int(row[2]) for row in rows if len(row) > 2}


def test_every_call_of_a_flood_is_shown_or_counted():
    with (
        Target(build("calls.c"), "time", 1_000_003) as target,
        Tracer("syscalls", "-e", "getppid", "-p", target.pid) as tracer,
    ):
        target.proceed()
        text = tracer.stop()
    dropped = re.search(r"Dropped +([\d,]*)", text)[1].replace(",", "")
    assert "Saw 1,000,003 system calls" in text
    assert text.count(" getppid() = ") + int(dropped or 0) == 1_000_003


def test_a_call_that_never_returns_is_shown():
    with Target(build("calls.c"), "time", 1) as target:
        (waiting,) = report_of("syscalls", "-k", "-d", 0.1, "-p", target.pid)["waiting"]
    assert waiting["text"] == "read(0, ..., 1) = ?"
    assert "main" in functions(waiting["frames"])


def test_it_ends_quietly_when_its_reader_does():
    script = '"$@" | head -1'
    command = (*MEMTRACE, "syscalls", "--", "sh", "-c", "while :; do : </dev/null; done")
    result = output_of("bash", "-o", "pipefail", "-c", script, "-", *command)
    assert result.returncode == 0
    assert len(result.stderr.splitlines()) == 1
