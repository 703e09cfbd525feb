"""What needs a machine of its own, or an old kernel. scripts/test-kernel runs these."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import Target, Tracer, build, held_by, report_of

from tracer.kernel.page_tables import populated_spans
from tracer.process.proc.cgroups import find_cgroup, find_unit
from tracer.process.proc.mappings import read_mappings
from tracer.process.proc.pages import touched_pages
from tracer.process.proc.process import Process
from tracer.process.proc.selection import find_in_cgroups

CGROUPS = Path("/sys/fs/cgroup")
LIMIT = 8 * 2**20


@pytest.fixture
def confined():
    """The words that start a command under a small limit on its memory."""
    assert os.environ["MEMTRACE_TEST_GUEST"]
    if not (CGROUPS / "small").exists():
        subprocess.run(["mount", "-t", "cgroup2", "none", CGROUPS], check=True)
        (CGROUPS / "cgroup.subtree_control").write_text("+memory")
        (CGROUPS / "small").mkdir()
        (CGROUPS / "small/memory.max").write_text(str(LIMIT))
    return "sh", "-c", f'echo $$ >{CGROUPS}/small/cgroup.procs && exec "$@"', "-"


def assert_killed_with_evidence(report):
    assert report["processes"][0]["ending"] == "was killed by SIGKILL from the OOM killer"
    assert LIMIT / 2 < held_by(report, "handle")[0] < LIMIT


def test_an_attached_process_that_runs_out_of_memory(confined):
    with (
        Target(*confined, build("grower.c"), 60, "kill") as target,
        Tracer("leaks", "--json", "--max-overhead", "off", "-p", target.pid) as tracer,
    ):
        target.proceed()
        assert_killed_with_evidence(json.loads(tracer.wait()))


def test_a_launched_one_is_not_scanned_while_its_pages_are_taken(confined):
    report = report_of("leaks", "--", *confined, build("grower.c"), 60, "kill")
    assert_killed_with_evidence(report)
    assert "OOM killer" in report["activity"][-1]["not_scanned"]


def test_an_old_kernels_page_tables_show_what_was_touched():
    with Target(build("ticker.c"), "sparse") as target:
        process = Process(target.pid)
        (vast,) = (each for each in read_mappings(process) if each.size >= 2**40)
        spans = list(populated_spans(process.folder, vast.start, vast.end))
        pages = touched_pages(process, [vast])
    assert sum(end - start for start, end in spans) <= 3 * 2**30
    assert any(abs(page - vast.start - 2**39) < 2**22 for page in pages.tolist())


def test_a_unit_is_found_by_its_cgroup(confined):
    (unit := CGROUPS / "system.slice/mail.service").mkdir(parents=True)
    with Target(build("growth.c"), "flat") as target:
        (unit / "cgroup.procs").write_text(str(target.pid))
        assert find_cgroup("/system.slice/mail.service") == find_unit("mail") == unit
        assert [each.pid for each in find_in_cgroups([unit.parent])] == [target.pid]
