"""A core gives the answer of the live process, and a bad one gives what it can."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    MEMTRACE,
    NOBODY,
    Target,
    build,
    census_of,
    counts_by_type,
    gcore,
    memtrace,
    output_of,
    report_of,
)

from tracer.capture.format.file import to_bytes
from tracer.capture.format.opening import open_capture
from tracer.commands.heap.taking import capture_core
from tracer.errors import MemtraceError
from tracer.render.report import text_report
from tracer.render.view import View
from tracer.session.progress import Progress


def kernel_core(target, folder):
    """This needs a kernel.core_pattern that is a plain name, as it is by default."""
    resource.prlimit(target.pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
    os.kill(target.pid, signal.SIGABRT)
    target.process.wait()
    (core,) = folder.glob("core*")
    return core


def blocks_of(report):
    """A core cannot tell what is resident."""
    (heap,) = report["heaps"]
    names = ("allocator", "used_bytes", "used_count", "free_bytes", "lost_bytes", "lost_count")
    return {name: heap[name] for name in names} | {
        "groups": counts_by_type(heap),
        "lost": counts_by_type(heap, "lost_count"),
        "holders": {each["name"]: each["retained_bytes"] for each in heap["holders"]},
    }


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    with Target(build("schedd.cpp"), 3001, 211, cwd=folder) as target:
        return kernel_core(target, folder)


@pytest.mark.parametrize("dump", [gcore, kernel_core])
@pytest.mark.parametrize(
    "command",
    [
        lambda: (build("schedd.cpp"), 3001, 211),
        lambda: (build("schedd.cpp", "-static-pie", "-s"), 3001, 211),
        lambda: (build("late.c"), "arenas"),
    ],
    ids=["C++", "static", "threads"],
)
def test_a_core_equals_the_live_process(tmp_path, dump, command):
    with Target(*command(), cwd=tmp_path) as target:
        live = census_of(target)
        path = dump(target, tmp_path)
    report = report_of("heap", "--core", path)
    path.unlink()
    assert blocks_of(report) == blocks_of(live)
    assert report["processes"] == live["processes"]


@pytest.mark.parametrize("tool", ["zstd", "xz -1", "lz4 -B4"])
def test_a_compressed_core_for_any_user(tmp_path, core, tool):
    with (tmp_path / "packed").open("wb") as packed:
        subprocess.run([*tool.split(), "-c", core], stdout=packed, check=True)
    result = output_of(*NOBODY, *MEMTRACE, "heap", "--json", "--core", packed.name)
    assert result.returncode == 0, result.stderr
    assert blocks_of(json.loads(result.stdout)) == blocks_of(report_of("heap", "--core", core))
    os.truncate(packed.name, (tmp_path / "packed").stat().st_size * 3 // 4)
    assert "core is cut short" in report_of("heap", "--core", packed.name)["summary"]


def test_names_come_only_from_a_file_with_the_right_build_id(tmp_path):
    (tmp_path / "saved").mkdir()
    program = shutil.copy(build("schedd.cpp"), tmp_path)
    with Target(program, 3001, 211) as target:
        path = gcore(target, tmp_path)
    shutil.move(program, tmp_path / "saved")
    shutil.copy(build("schedd.cpp", "-O1"), program)
    bare, named = (
        report_of("heap", "--core", path),
        report_of("heap", "--core", path, "--debug-dir", tmp_path / "saved"),
    )
    assert "job_queue" not in blocks_of(bare)["holders"]
    assert "ClassAd" not in blocks_of(bare)["groups"]
    assert "no file has the core's build id of schedd" in bare["notes"][1]
    assert blocks_of(bare)["lost_bytes"] == blocks_of(named)["lost_bytes"]
    assert blocks_of(named)["groups"]["ClassAd"] == 3001


def test_a_core_that_is_cut_short_within_its_heap(tmp_path, core):
    (tmp_path / "part").write_bytes(core.read_bytes()[:500_000])
    report = report_of("heap", "--core", tmp_path / "part")
    assert "core is cut short, and lacks its last" in report["summary"]
    assert report["findings"] == []
    assert 1000 < blocks_of(report)["groups"]["ClassAd"] < 3001
    assert memtrace("heap", "--check", "--core", tmp_path / "part").returncode == 1


@pytest.mark.parametrize("dump", [gcore, kernel_core])
def test_a_core_that_lacks_a_writable_file_calls_nothing_lost(tmp_path, dump):
    with Target(build("late.c"), "file", cwd=tmp_path) as target:
        report = report_of("heap", "--core", dump(target, tmp_path))
    assert report["findings"] == []
    assert f"its mapping of {tmp_path}/pointers could not be read" in report["summary"]


def test_a_core_that_lacks_the_heap(tmp_path):
    with Target(build("schedd.cpp"), 3001, 211, cwd=tmp_path) as target:
        Path(f"/proc/{target.pid}/coredump_filter").write_text("0x10")
        report = report_of("heap", "--core", kernel_core(target, tmp_path))
    assert "The core lacks the process's private memory" in report["summary"]
    assert report["heaps"][0]["lost_count"] is None


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/bin/true", "not a core"),
        ("/missing", "No such file"),
        ("/dev/zero", "not a regular file"),
    ],
)
def test_what_is_no_core_is_refused(path, cause):
    result = memtrace("heap", "--core", path)
    assert result.returncode == 1
    assert cause in result.stderr


def test_any_damage_is_read_or_refused(tmp_path, times=150):
    """Any exception but a refusal is a bug. So is a hang, which the time limit shows."""
    with Target(build("late.c", "-static"), "list", 300, cwd=tmp_path) as target:
        whole = kernel_core(target, tmp_path).read_bytes()
    words = np.frombuffer(whole, np.uint64, len(whole) // 8)
    used, generator, outcomes = np.flatnonzero(words).tolist(), random.Random(15), set()
    for _ in range(times):
        damaged = words.copy()
        # The headers and the notes come first.
        places = used[: generator.choice((60, 300, len(used)))]
        for at in generator.choices(places, k=generator.choice((1, 3, 30))):
            other = int(words[generator.choice(used)])
            values = (
                0,
                2**64 - 1,
                2**47,
                generator.getrandbits(12),
                other,
                int(words[at]) ^ 1 << generator.randrange(64),
            )
            damaged[at] = generator.choice(values)
        end = generator.randrange(len(whole)) if generator.random() < 0.2 else len(whole)
        (tmp_path / "bad").write_bytes(damaged.tobytes()[:end])
        try:
            capture = capture_core(tmp_path / "bad", (), Progress(), payloads=True)
            assert "\x1b" not in text_report(capture, View())
            (tmp_path / "saved").write_bytes(to_bytes(capture))
            outcomes.add(open_capture(tmp_path / "saved") == capture)
        except MemtraceError as error:
            assert "saved" not in error.cause
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
