"""Deaths and hangs of children are found, counted and explained."""

import json
import os
import shutil
import signal
import subprocess
import uuid

import pytest
from harness import (
    PRIVATE_NETWORK,
    Target,
    Tracer,
    assert_nothing_dropped,
    build,
    functions,
    library,
    report_of,
    wait_until,
)


def watch(*command, options=("--json",), **target_options):
    with (
        Target(*command, **target_options) as target,
        Tracer("forkcrash", "-p", target.pid, *options) as tracer,
    ):
        target.proceed("done")
        return tracer.report() if "--json" in options else tracer.stop()


def crash_of(how, *arguments, flags=(), **environment):
    report = watch(build("forks.c", *flags), how, *arguments, env=os.environ | environment)
    assert_nothing_dropped(report)
    (crash,) = report["crashes"]
    return crash


@pytest.mark.parametrize(
    ("how", "name", "code", "place", "function"),
    [
        ("segv", "SIGSEGV", "SEGV_MAPERR", "null page", "read_bad_pointer"),
        ("vfork", "SIGSEGV", "SEGV_MAPERR", "null page", "read_bad_pointer"),
        ("clone3", "SIGSEGV", "SEGV_MAPERR", "null page", "read_bad_pointer"),
        ("read-only", "SIGSEGV", "SEGV_ACCERR", "read-only", "misbehave"),
        ("bad-call", "SIGSEGV", "SEGV_MAPERR", "unmapped", "call_bad_pointer"),
        ("bus", "SIGBUS", "BUS_ADRERR", "past the end of a mapped file", "misbehave"),
        ("divide", "SIGFPE", "FPE_INTDIV", None, "misbehave"),
        ("illegal", "SIGILL", "ILL_ILLOPN", None, "misbehave"),
        ("trap", "SIGTRAP", "SI_KERNEL", None, "misbehave"),
        ("seccomp", "SIGSYS", "SYS_SECCOMP", None, "forbid_getppid"),
    ],
)
def test_each_way_to_die(how, name, code, place, function):
    crash = crash_of(how, 3)
    assert crash["signal"] == name
    assert crash["signal_code"] == code
    assert crash["fault_place"] == place
    assert crash["count"] == 3
    assert len(set(crash["pids"])) == 3
    assert crash["phase"] == "before-exec"
    assert function in functions(crash["frames"])[:2]
    for frames in (crash["frames"], crash["fork_frames"]):
        assert {"start_child", "main", "_start"} <= set(functions(frames))
    assert crash["complete"]


def test_the_stack_equals_gdbs():
    crash = crash_of("handler")
    script = ("set follow-fork-mode child", "run", "bt")
    options = (word for line in script for word in ("-ex", line))
    command = ["gdb", "-nx", "-batch", *options, "--args", build("forks.c"), "handler"]
    output = subprocess.run(command, capture_output=True, text=True, input="\n").stdout
    lines = [int(line.rpartition(":")[2]) for line in output.splitlines() if line.startswith("#")]
    assert [frame["line"] for frame in crash["frames"]][: len(lines)] == lines
    assert len(lines) == 6
    assert crash["phase"] == "atfork"
    assert crash["fault_address"] == 0x58


def test_an_overflow():
    crash = crash_of("overflow", 3)
    assert crash["count"] == 3
    assert crash["fault_place"] == "stack guard"
    assert crash["cut"] == "too-deep"
    assert set(functions(crash["frames"])) == {"overflow"}


def test_a_crash_in_a_thread():
    assert functions(crash_of("thread")["frames"])[:2] == ["read_bad_pointer", "crashing_thread"]


def test_a_crash_just_after_exec():
    shared = library("crashes_at_once.c", "libwork.so", "-DLIBRARY")
    crash = crash_of("spawn", CHILD=str(build("crashes_at_once.c", str(shared))))
    assert crash["phase"] == "after-exec"
    assert crash["implicated"] == "libwork.so"
    assert functions(crash["frames"])[:2] == ["library_work", "main"]
    assert {"posix_spawn", "start_child"} <= set(functions(crash["fork_frames"]))
    assert crash["complete"]


def test_a_fork_handler_whose_library_was_unloaded():
    crash = crash_of("unloaded", CHILD=str(library("unloaded_handler.c", "libgone.so")))
    assert crash["phase"] == "atfork"
    assert crash["fault_access"] == "executing"
    assert crash["frames"][0]["offset"] == crash["fault_address"]
    assert "start_child" in functions(crash["frames"])


@pytest.mark.parametrize(
    ("how", "final"), [("raise-again", "SIGSEGV"), ("handle-abort", "SIGABRT")]
)
def test_the_original_fault_is_shown(how, final):
    crash = crash_of(how)
    assert crash["signal"] == "SIGSEGV"
    assert crash["fault_address"] == 0x58
    assert crash["raised_again_as"] == final
    assert crash["frames"][0]["function"] == "read_bad_pointer"


def test_a_fault_that_is_survived_is_no_crash():
    assert watch(build("forks.c"), "survive", 5)["crashes"] == []


@pytest.mark.parametrize("flags", [(), ("-static",)], ids=str)
def test_last_words_with_standard_error_closed(flags):
    assert crash_of("bad-free", flags=flags)["message"] == "free(): invalid pointer"
    assert (
        'misbehave: Assertion `!IS("assert")\' failed.'
        in crash_of("assert", flags=flags)["message"]
    )


def test_a_child_from_before_the_trace_and_the_sender_of_its_signal():
    with Target(build("forks.c"), "pause") as target:
        child = int(float(target.proceed()))
        with Tracer("forkcrash", "--json", "-p", target.pid) as tracer:
            sender = subprocess.Popen(["sh", "-c", f"kill -ABRT {child}"])
            assert sender.wait() == 0
            assert target.line() == "done"
            (crash,) = tracer.report()["crashes"]
    assert crash["pids"] == [child]
    assert crash["sender"] == {"pid": sender.pid, "name": "sh", "uid": 0}


def test_exactly_101_of_ten_thousand():
    crash = crash_of("segv", 10_000, 99)
    assert crash["count"] == 101
    assert len(set(crash["pids"])) == 101
    assert crash["ordinal"] == 99


def test_no_payload_or_environment_and_where_the_calls_part():
    crash = crash_of("secret", 3, 3, PASSWORD="hunter2")
    assert "hunter2" not in str(crash)
    assert crash["healthy_children"] == 2
    assert crash["syscalls"][crash["first_unusual_call"] - 1 :][:4] == [
        "getuid() = 0",
        'openat(AT_FDCWD, "/dev/null", O_WRONLY) = 3</dev/null>',
        "write(3</dev/null>, ..., 7) = 7",
        'execve("/no/such/program", [/* 1 argument */], ...) = -1 ENOENT',
    ]


def test_the_daemon_itself_when_launched():
    (crash,) = report_of("forkcrash", "--", build("forks.c"), "itself")["crashes"]
    assert crash["generation"] == 0
    assert functions(crash["frames"])[:2] == ["read_bad_pointer", "main"]


def test_a_restarted_daemon_is_picked_up_before_its_first_fork(tmp_path):
    program = shutil.copy(build("forks.c"), tmp_path / uuid.uuid4().hex[:12])
    with (
        Target(program, "segv") as first,
        Tracer("forkcrash", "--json", "-n", program.name) as tracer,
    ):
        first.finish()
        subprocess.run([program, "segv", "2"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        assert tracer.report()["crashes"][0]["count"] == 3


def test_hangs_and_spins_are_reported_and_idle_workers_are_not():
    program = build("forks.c")
    with (
        Target(program, "idle", 4) as idle,
        Target(program, "hang", 2) as hang,
        Target(program, "handler-hang") as in_handler,
        Target(program, "spin") as spin,
    ):
        targets = (idle, hang, in_handler, spin)
        pids = ",".join(str(each.pid) for each in targets)
        with Tracer("forkcrash", "--json", "-p", pids, "-d", 7) as tracer:
            for target in targets:
                target.proceed("done")
            report = json.loads(tracer.wait())
    found = {crash["roots"][0]: crash for crash in report["crashes"]}
    assert {
        root: (c["kind"], c["count"], c["phase"], c["signal"]) for root, c in found.items()
    } == {
        hang.pid: ("hang", 2, "before-exec", None),
        in_handler.pid: ("hang", 1, "atfork", None),
        spin.pid: ("spin", 1, "before-exec", None),
    }
    assert {"take_lock", "misbehave", "main"} <= set(functions(found[hang.pid]["frames"]))
    assert found[hang.pid]["parent_threads"] == 2
    assert found[hang.pid]["syscalls"][-1].endswith("FUTEX_WAIT_PRIVATE, 2, NULL) = ?")
    assert report["spins"][0]["cycle"] == ["sched_yield() = 0"]


def test_a_name_service_module_that_crashes_in_libldap():
    module = library("nss_module.c", "libnss_directory.so.2", "-lldap")
    environment = os.environ | {"LD_LIBRARY_PATH": str(module.parent)}
    with (
        Target(*PRIVATE_NETWORK, build("nss_daemon.c"), env=environment) as daemon,
        Tracer("forkcrash", "-p", daemon.pid) as tracer,
    ):
        daemon.proceed("done")
        wait_until(lambda: "still tracing" in tracer.so_far())
        report = tracer.stop(signal.SIGTERM).partition("still tracing")[2].partition("\n\n")[2]
    opening = " ".join(report.partition("\n\n")[0].split())
    assert opening.startswith(f"2 of 3 children of nss_daemon ({daemon.pid}) died by SIGSEGV, ")
    for phrase in (
        "inside a fork handler of libnss_directory.so.2. They never reached exec.",
        "The first fork survived.",
        "the connection to 127.0.0.1:389 (ldap)",
        "had called into libl",
    ):
        assert phrase in opening
    assert "ldap_free_urldesc" in report
    assert " -> 127.0.0.1:389 ldap>" in report
    assert max(map(len, report.splitlines())) <= 100


@pytest.mark.parametrize("flags", [(), ("-static",)], ids=str)
def test_glibcs_message_from_a_first_child_that_aborts_at_once(flags):
    (crash,) = report_of("forkcrash", "--", build("aborts_at_once.c", *flags))["crashes"]
    assert "double free" in crash["message"]


def test_a_plain_abort_has_no_message():
    (crash,) = report_of("forkcrash", "--", build("aborts_at_once.c"), "plain")["crashes"]
    assert crash["message"] is None
