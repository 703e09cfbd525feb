"""The heap profiles of tcmalloc and jemalloc are read as their own tools read them."""

import os
import random
import re
from ctypes.util import find_library

import pytest
from harness import build, memtrace, output_of, report_of

from tracer.capture.format.opening import open_capture
from tracer.errors import MemtraceError

RECORDS = """\
     3:     9000 [     5:    20000] @ 0x401234 0x7f0000001235
   700:    70000 [   700:    70000] @ 0x401300
     0:        0 [     1:       16] @ 0x401400
"""
MAPS = {
    "MAPPED_LIBRARIES:": """\
00400000-00500000 r-xp 00000000 08:01 11 /opt/my server
7f0000001000-7f0000009000 r-xp 00004000 08:01 12   /lib/libjob.so
""",
    "--- Memory map: ---": """\
\tbuild=/opt
  00400000-00500000: $build/server
  7f0000001000-7f0000009000: /lib/libjob.so (@4000)
""",
}


def profile(kind, heading="MAPPED_LIBRARIES:"):
    return f"heap profile: 703: 79000 [706: 90016] @ {kind}\n{RECORDS}{heading}\n{MAPS[heading]}"


def pprof_total(path):
    result = output_of("go", "tool", "pprof", "-top", "-unit=B", "-symbolize=none", path)
    return int(re.findall(r"of (\d+)B total", result.stdout)[0])


def total(report):
    return sum(stack["bytes"] for stack in report["stacks"])


@pytest.mark.parametrize(
    "kind", ["heapz_v2/524288", "heap_v2/4096", "heap/8192", "heapprofile", "growthz"]
)
def test_the_total_equals_pprofs(tmp_path, kind):
    (path := tmp_path / "heap").write_text(profile(kind))
    assert total(report_of("report", path)) == pprof_total(path)


@pytest.mark.parametrize("heading", MAPS)
def test_frames_keep_their_addresses_within_their_files(tmp_path, heading):
    (path := tmp_path / "heap").write_text(profile("heapprofile", heading))
    frames = report_of("report", path)["stacks"][1]["frames"]
    assert [frame["offset"] for frame in frames] == [0x401233, 0x4234]
    assert frames[0]["module"].endswith("server")
    assert frames[1]["module"] == "libjob.so"


def test_however_it_was_saved(tmp_path):
    (path := tmp_path / "heap").write_text(profile("heapz_v2/4096"))
    expected = open_capture(path)
    path.write_text("\ufeff\n" + profile("heapz_v2/4096").replace("\n", " \r\n\r\n"))
    assert open_capture(path) == expected


def test_what_tcmalloc_writes(tmp_path):
    environment = {"LD_PRELOAD": find_library("tcmalloc"), "HEAPPROFILE": str(tmp_path / "run")}
    output_of(build("lists.c"), env=os.environ | environment)
    (path,) = tmp_path.iterdir()
    report = report_of("report", path)
    assert total(report) == pprof_total(path) > 40_000_000
    assert "lists" in {frame["module"] for frame in report["stacks"][0]["frames"]}


def test_what_jemalloc_writes(tmp_path):
    settings = f"prof:true,prof_final:true,lg_prof_sample:14,prof_prefix:{tmp_path}/run"
    environment = {"LD_PRELOAD": find_library("jemalloc"), "MALLOC_CONF": settings}
    output_of(build("lists.c"), env=os.environ | environment)
    (path,) = tmp_path.iterdir()
    witness = output_of("jeprof", "--text", "--show_bytes", build("lists.c"), path).stdout
    expected = int(re.findall(r"Total: (\d+) B", witness)[0])
    assert total(report_of("report", path)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (profile("heap_v9/1"), "no kind of profile that memtrace knows"),
        (profile("heapprofile").replace("700:", "seven:", 1), "line 3 is no part"),
        (profile("heapprofile").splitlines()[0], "cut short"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, text, problem):
    (path := tmp_path / "heap").write_text(text)
    result = memtrace("report", path)
    assert problem in " ".join(result.stderr.split())
    assert result.returncode == 1


def test_any_damage_is_read_or_refused(tmp_path):
    generator, outcomes, path = random.Random(13), set(), tmp_path / "heap"
    for _ in range(2000):
        text = list(profile("heapz_v2/4096", generator.choice(list(MAPS))))
        for _ in range(2):
            text[generator.randrange(len(text))] = generator.choice(
                ["", "0", "9" * 20, "\n", "@", "f"]
            )
        path.write_text("".join(text))
        try:
            outcomes.add(bool(open_capture(path)))
        except MemtraceError:
            outcomes.add(False)
    assert outcomes == {True, False}
