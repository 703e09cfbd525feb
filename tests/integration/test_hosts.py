"""Containers, changed files, and what is left on the host afterwards."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    MEMTRACE,
    Running,
    Target,
    Tracer,
    build,
    functions,
    held_by,
    library,
    memtrace,
    output_of,
    trace_heap,
    wait_until,
)

from tracer.process.proc.process import children_by_parent, read_status

PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]

# For each command: its options, its program, and what shows that it saw the program's own code.
COMMANDS = {
    "leaks": (
        ["leaks", "-o", 0],
        ["lifecycle.c", "plain"],
        lambda r: held_by(r, "leak", "lost_") == (10100, 101),
    ),
    "fast": (
        ["leaks", "--fast", "--sample", 1, "-o", 0],
        ["lifecycle.c", "plain"],
        lambda r: held_by(r, "leak")[1] >= 100,
    ),
    "forkcrash": (
        ["forkcrash"],
        ["forks.c", "segv"],
        lambda r: "read_bad_pointer" in functions(r["crashes"][0]["frames"]),
    ),
    "spin": (
        ["spin"],
        ["spins.c", "masks"],
        lambda r: "juggle_masks" in functions(r["spins"][0]["frames"]),
    ),
    "syscalls": (
        ["syscalls", "-k", "-e", "write"],
        ["lifecycle.c", "plain"],
        lambda r: "main" in functions(r["calls"][0]["frames"]),
    ),
    "rss": (
        ["rss", "--stacks"],
        ["growth.c", "touches"],
        lambda r: held_by(r, "fills_pool")[0] == 13 * 2**20,
    ),
}
each_command = pytest.mark.parametrize("command", COMMANDS)


def assert_traced(command, target, pid, prefix=()):
    options, _, is_right = COMMANDS[command]
    with Tracer(*options, "--json", "-p", pid, prefix=prefix) as tracer:
        target.proceed()
        if command == "spin":
            tracer.wait_for_finding()
        # nsenter forks, and passes no signal on.
        os.kill(children_by_parent()[tracer.pid][0] if prefix else tracer.pid, signal.SIGINT)
        report = json.loads(tracer.wait())
    assert is_right(report), report


def program_for(command):
    source, *arguments = COMMANDS[command][1]
    return build(source), arguments


@each_command
def test_a_target_in_a_container_on_an_overlay(tmp_path, command):
    """The program, and the copy of libc that it maps, exist only inside the container."""
    program, arguments = program_for(command)
    script = f"""
        mount -t tmpfs none {tmp_path} && cd {tmp_path} && mkdir lower upper work root
        cp {program} lower/daemon && cp /usr/lib/x86_64-linux-gnu/libc.so.6 lower/
        mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work root
        LD_LIBRARY_PATH=$PWD/root exec root/daemon "$@"
    """
    with Target(
        *PID_NAMESPACE, "--user", "--map-root-user", "sh", "-ec", script, "-", *arguments
    ) as container:
        (pid,) = children_by_parent()[container.pid]
        assert_traced(command, container, pid)


@each_command
def test_memtrace_inside_a_pid_namespace(command):
    program, arguments = program_for(command)
    with Target(*PID_NAMESPACE, program, *arguments) as container:
        (pid,) = children_by_parent()[container.pid]
        assert_traced(
            command, container, 1, prefix=["nsenter", "--target", pid, "--pid", "--mount"]
        )


def test_a_pid_namespace_with_the_hosts_proc_is_refused():
    result = output_of("unshare", "--pid", "--fork", *MEMTRACE, "leaks", "-p", 1)
    assert result.returncode == 1
    assert "--mount-proc" in result.stderr


@each_command
def test_a_program_and_a_library_that_were_deleted(tmp_path, command):
    program, arguments = program_for(command)
    shutil.copy("/usr/lib/x86_64-linux-gnu/libc.so.6", tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    with Target(shutil.copy(program, tmp_path), *arguments, env=environment) as target:
        for file in tmp_path.iterdir():
            file.unlink()
        assert_traced(command, target, target.pid)


@pytest.mark.parametrize(
    "how", ["main-has-exited", "drops-root", "many-threads", "execs", "stopped"]
)
def test_the_other_commands_on_an_unusual_process_all_at_once(how):
    with Target(build("lifecycle.c"), how, build("family.c")) as target:
        if how == "stopped":
            target.process.send_signal(signal.SIGSTOP)
        with (
            Tracer("syscalls", "--json", "-k", "-e", "write", "-p", target.pid) as calls,
            Tracer("forkcrash", "--json", "-p", target.pid) as forks,
            Tracer("spin", "--json", "-p", target.pid) as spins,
            Tracer("rss", "--stacks", "--json", "-p", target.pid) as rss,
        ):
            if how == "stopped":
                assert read_status(Path(f"/proc/{target.pid}"))["State"].startswith("T")
                target.process.send_signal(signal.SIGCONT)
            target.proceed()
            assert spins.report()["spins"] == []
            assert rss.report()["footprints"][0]["rss"][-1] > 0
            assert calls.report()["calls"][0]["complete"]
            target.process.send_signal(signal.SIGABRT)
            assert json.loads(forks.wait())["crashes"][0]["sender"]["pid"] == os.getpid()


def test_three_hundred_libraries(tmp_path):
    plugins = [
        shutil.copy(library("plugin.c", "libplugin.so"), tmp_path / f"lib{n}.so")
        for n in range(300)
    ]
    late = library("plugin.c", "liblate.so", "-DINNER=late")
    environment = os.environ | {"LD_PRELOAD": " ".join(map(str, plugins))}
    report = trace_heap(build("reloads.c"), late, env=environment)
    assert all(stack["complete"] for stack in report["stacks"])
    assert held_by(report, "main")[1] > 1009


REUSE = """
import os, subprocess, sys
program, *command = sys.argv[1:]
start = lambda: subprocess.Popen([program, "plain"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
first, other = start(), start()
first.stdout.readline(), other.stdout.readline()
tracer = subprocess.Popen([*command, "-p", f"{first.pid},{other.pid}"], stderr=subprocess.PIPE)
tracer.stderr.readline()
first.kill(), first.wait()
open("/proc/sys/kernel/ns_last_pid", "w").write(str(first.pid - 1))
second = start()
assert second.pid == first.pid
second.communicate(), other.kill(), tracer.wait()
"""


@pytest.mark.parametrize(("command", "key"), [("leaks", "stacks"), ("syscalls", "summary")])
def test_a_pid_that_is_reused_is_not_traced(command, key):
    arguments = (
        build("lifecycle.c"),
        *MEMTRACE,
        command,
        "--json",
        *["-e", "write"] * (command == "syscalls"),
    )
    result = output_of(*PID_NAMESPACE, sys.executable, "-c", REUSE, *arguments)
    assert result.stderr == ""
    assert json.loads(result.stdout)[key] == []


@pytest.mark.parametrize("command", ["leaks", "forkcrash", "spin", "syscalls"])
def test_a_32_bit_target_is_refused(command):
    program = build("pause_32.S", "-m32", "-nostdlib", "-static")
    with Running([program]) as target:
        for choice in (("-p", target.pid), ("--", program)):
            result = memtrace(command, *choice)
            assert result.returncode == 1
            assert "32-bit" in result.stderr


def test_lockdown_is_refused():
    script = (
        "cd /sys/kernel; mount -t tmpfs none security; echo 'none [confidentiality]' "
        ">security/lockdown"
    )
    result = output_of(
        "unshare",
        "--mount",
        "sh",
        "-ec",
        f'{script}; exec "$@"',
        "-",
        *MEMTRACE,
        "spin",
        "--",
        "true",
    )
    assert result.returncode == 1
    assert "lockdown=integrity" in result.stderr


def kernel_objects(pid):
    infos = "".join(each.read_text() for each in Path(f"/proc/{pid}/fdinfo").iterdir())
    return {int(line.split()[1]) for line in infos.splitlines() if line.startswith("prog_id")}


def loaded_programs():
    return {each["id"] for each in json.loads(output_of("bpftool", "--json", "prog").stdout)}


@pytest.mark.parametrize(
    "options",
    [["leaks", "-f"], ["forkcrash"], ["spin"], ["syscalls"], ["rss", "--stacks"]],
    ids=str,
)
def test_nothing_remains_after_sigkill(options):
    with Target(build("lifecycle.c"), "child-leaks") as target:
        with Tracer(*options, "-p", target.pid) as tracer:
            programs = kernel_objects(tracer.pid)
            assert programs <= loaded_programs()
            assert programs
            tracer.stop(signal.SIGKILL, status=-signal.SIGKILL)
        wait_until(lambda: not programs & loaded_programs())
        assert read_status(Path(f"/proc/{target.pid}"))["TracerPid"] == "0"
        target.proceed("done")


def test_a_launched_command_outlives_a_killed_tracer():
    with Tracer("leaks", "--", build("family.c"), stdin=subprocess.PIPE) as tracer:
        wait_until(lambda: "ready" in tracer.so_far())
        tracer.process.kill()
        tracer.process.stdin.close()
        assert wait_until(lambda: "done" in tracer.so_far())
