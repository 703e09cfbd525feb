"""Builds the test programs, runs them in step with a test, and runs memtrace on them."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from ctypes.util import find_library
from pathlib import Path

from tracer.binary.elf import ElfFile
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.process import Process, read_status

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests/programs"
SAMPLES = sorted((ROOT / "tests/samples").glob("*.mtrace"))
MEMTRACE = [sys.executable, "-m", "tracer"]
PRIVATE_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
# The one capability lets it read a checkout that only root may.
NOBODY = [
    "setpriv",
    "--reuid=65534",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
]
PRELOADS = {
    "glibc": "",
    "jemalloc": find_library("jemalloc"),
    "tcmalloc": find_library("tcmalloc_minimal"),
    "mimalloc": find_library("mimalloc"),
}
MORE_FLAGS = os.environ.get("MEMTRACE_TEST_CFLAGS", "").split()
# Programs that drop their privileges must still be able to read their own files.
BUILDS = Path(tempfile.mkdtemp(prefix="memtrace-tests-"))
BUILDS.chmod(0o755)
atexit.register(shutil.rmtree, BUILDS, ignore_errors=True)


@functools.cache
def build(source, *flags, name=None, compiler=None):
    """Compiles as a distribution would: optimised, and with no frame pointers."""
    folder = Path(tempfile.mkdtemp(dir=BUILDS))
    folder.chmod(0o755)
    output = folder / (name or Path(source).stem)
    compiler = compiler or ("g++" if source.endswith(".cpp") else "gcc")
    common = ["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-w", *MORE_FLAGS]
    subprocess.run([compiler, *common, PROGRAMS / source, "-o", output, *flags], check=True)
    return output


@functools.cache
def build_go(go="go", flags=(), package=".", cgo=False):
    output = Path(tempfile.mkdtemp(dir=BUILDS)) / "holder"
    environment = os.environ | {
        "CGO_ENABLED": str(int(cgo)),
        "GOTOOLCHAIN": "local",
        "GOCACHE": str(BUILDS / "go"),
    }
    command = (go, "build", "-buildvcs=false", *flags, "-o", output, package)
    result = output_of(*command, cwd=PROGRAMS / "go", env=environment)
    assert result.returncode == 0, result.stderr
    return output


def example(source, *flags):
    return build(str(ROOT / "examples" / source), *flags)


def library(source, name, *flags):
    return build(source, "-shared", "-fPIC", *flags, name=name)


def open_elf(path):
    return ElfFile(os.open(path, os.O_RDONLY), str(path))


def words(*arguments):
    return [str(each) for each in arguments]


def output_of(*command, **options):
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    return subprocess.run(words(*command), capture_output=True, text=True, **options)


def memtrace(*arguments, **options):
    return output_of(*MEMTRACE, *arguments, **options)


def report_of(command, *arguments, **options):
    result = memtrace(command, "--json", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def save_capture(path, *command):
    result = memtrace("leaks", "-w", path, "--", *command)
    assert result.returncode == 0, result.stderr
    return path


# The scan would take over ten minutes, which is longer than a test may.
SLOW_MEMORY = """
import time, tracer.process.image.memory as image
image.BATCH_PAGES = 1
import tracer.process.proc.memory as memory
read = memory.LiveMemory.read_into
memory.LiveMemory.read_into = lambda *arguments: (time.sleep(0.05), read(*arguments))
import tracer.__main__
"""


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def wait_until_asleep(pid):
    """A program says its word just before it waits for the answer."""
    wait_until(lambda: read_status(Path(f"/proc/{pid}"))["State"].startswith("S"))


def announcing(module, owner, method):
    """Returns code for a Tracer that says the method's name and arguments after each call."""
    return f"""
import sys
from {module} import {owner} as owner
def announce(self, *arguments, method=owner.{method}):
    result = method(self, *arguments)
    print("Called {method}", *arguments, file=sys.stderr, flush=True)
    return result
owner.{method} = announce
import tracer.__main__
"""


class Running:
    """A process in a group of its own, all of which is killed on the way out."""

    def __init__(self, command, job=False, **options):
        """Ctrl-Z stops only a `job`, whose parent is in the same session."""
        group = {"preexec_fn": os.setpgrp} if job else {"start_new_session": True}
        self.process = subprocess.Popen(words(*command), text=True, **group, **options)
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self.process:
            pass


class Target(Running):
    """A program that calls pause_at("ready") first."""

    def __init__(self, *command, **options):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        assert self.line() == "ready"

    def line(self):
        return self.process.stdout.readline().strip()

    def proceed(self, expected=None):
        """Lets it run on, and returns what it says next."""
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        said = self.line()
        assert expected in (None, said), said
        return said

    def finish(self):
        self.process.stdin.close()
        return self.process.wait()


class Tracer(Running):
    """A memtrace that has said `Tracing`."""

    def __init__(self, *arguments, prefix=(), code=None, **options):
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [*prefix, *((sys.executable, "-c", code) if code else MEMTRACE), *arguments]
        super().__init__(command, stdout=self._output, stderr=subprocess.PIPE, **options)
        self.errors = ""
        while not (line := self.process.stderr.readline()).startswith("Tracing"):
            assert line, self.errors
            self.errors += line

    def __exit__(self, *_):
        super().__exit__()
        self._output.close()

    def so_far(self):
        return os.pread(self._output.fileno(), 2**31 - 4096, 0).decode()

    def wait_for(self, text):
        """Reads standard error up to a line with this text."""
        while text not in (line := self.process.stderr.readline()):
            assert line

    def wait_for_finding(self):
        """With --json, findings are announced on standard error."""
        self.wait_for("still tracing")

    def wait(self, status=0):
        self.errors += self.process.stderr.read()
        assert self.process.wait() == status, self.errors
        return self.so_far()

    def stop(self, number=signal.SIGINT, status=0):
        self.process.send_signal(number)
        return self.wait(status)

    def report(self):
        return json.loads(self.stop())


@contextlib.contextmanager
def redis(folder):
    """Yields a server and its socket. The server's own package would start a service."""
    server, socket = folder / "redis-server", folder / "redis.socket"
    if other := os.environ.get("MEMTRACE_TEST_REDIS"):
        server = other
    else:
        shutil.copy(shutil.which("redis-check-rdb"), server)
    command = [server, "--port", 0, "--unixsocket", socket, "--save", "", "--dir", folder]
    with Running(command, stdout=subprocess.DEVNULL) as running:
        wait_until(lambda: output_of("redis-cli", "-s", socket, "ping").stdout == "PONG\n")
        yield running, socket


def trace_heap(*command, options=(), **target_options):
    """Attaches at "ready", and reports at "done"."""
    with (
        Target(*command, **target_options) as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid, *options) as tracer,
    ):
        target.proceed("done")
        report = tracer.report()
        assert target.finish() == 0
    return report


def census_of(target, *options, prefix=()):
    """Returns the JSON of `heap`, for a process that waits."""
    wait_until_asleep(target.pid)
    result = output_of(*prefix, *MEMTRACE, "heap", "--json", "-p", target.pid, *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def counts_by_type(heap, key="count"):
    return {each["type"] or each["size"]: each[key] for each in heap["groups"] if each[key]}


def gcore(target, folder):
    wait_until_asleep(target.pid)
    result = output_of("gcore", "-o", folder / "core", target.pid)
    assert result.returncode == 0, result.stderr
    return folder / f"core.{target.pid}"


def libc_code(pid):
    """It holds a breakpoint for each probe."""
    process = Process(pid)
    (code,) = (m for m in read_mappings(process) if m.is_code_file and m.name == "libc.so.6")
    return process.read(code.start, code.size)


def functions(frames):
    return [frame["function"] for frame in frames]


def stacks_with(report, function):
    return [stack for stack in report["stacks"] if function in functions(stack["frames"])]


def held_by(report, function, key=""):
    """The bytes and blocks of the stacks that pass through a function."""
    stacks = stacks_with(report, function)
    return tuple(sum(stack[key + unit] for stack in stacks) for unit in ("bytes", "count"))


def assert_nothing_dropped(report):
    assert report["dropped"] == {"allocations": 0, "stacks": 0, "events": 0}
