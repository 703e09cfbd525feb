"""Files that a target's owner controls cost their own frames, and nothing else."""

import os
import random
import shutil
import subprocess
import time
import tracemalloc

import pytest
from harness import (
    Target,
    Tracer,
    announcing,
    build,
    functions,
    held_by,
    library,
    stacks_with,
    trace_heap,
)

from tracer.binary.debug_files import find_debug_file, mini_debug_file
from tracer.binary.elf import ElfFile, MalformedElf
from tracer.capture.model.run import Host, Run
from tracer.commands.leaks.investigation import HeapInvestigation
from tracer.commands.leaks.options import HeapOptions
from tracer.kernel import programs
from tracer.process.proc.process import Process
from tracer.recording.stacks.unwind_table import load_table


def test_mutated_files_are_read_or_refused_within_bounds(monkeypatch):
    monkeypatch.setenv("MEMTRACE_CACHE", "/proc/none")
    original = build("stacks.cpp", "-g0").read_bytes()
    frames = ElfFile.from_bytes(original, "original").section(".eh_frame")
    areas = (
        range(1024),
        range(frames.offset, frames.offset + frames.size),
        range(len(original) - 2500, len(original)),
    )
    generator, tables = random.Random(16), 0
    tracemalloc.start()
    for _ in range(400):
        content, area, start = bytearray(original), generator.choice(areas), time.process_time()
        for _ in range(generator.choice((1, 8, 60))):
            content[generator.choice(area)] = generator.choice(
                (0, 0x7F, 0x80, 0xFF, generator.randrange(256))
            )
        try:
            elf = ElfFile.from_bytes(bytes(content), "mutant")
        except MalformedElf:
            continue
        table = load_table(elf)
        starts = (table.words[: table.rows] & 0xFFFFFFFF).tolist()
        assert starts[0] == 0
        assert starts == sorted(set(starts))
        assert int((table.words[: table.rows] >> 32).max()) < len(table.words) - table.rows
        elf.symbols.covering(elf.entry), elf.exports.find("main"), elf.imports
        find_debug_file(elf, []), mini_debug_file(elf)
        assert time.process_time() - start < 5
        tables += table.rows > 20
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tables > 200
    assert peak < 100e6


@pytest.mark.parametrize("section", [".eh_frame", ".debug_info", ".debug_line", ".symtab"])
def test_a_damaged_library_costs_only_its_own_frames(tmp_path, section):
    plugin = shutil.copy(library("plugin.c", "libplugin.so"), tmp_path / "libdamaged.so")
    region = ElfFile(os.open(plugin, os.O_RDONLY), "plugin").section(section)
    with plugin.open("r+b") as file:
        file.seek(region.offset + 12)
        file.write(random.Random(17).randbytes(region.size - 12))
    report = trace_heap(build("stacks.cpp"), plugin)
    (own,) = (stack for stack in report["stacks"] if stack["bytes"] == 70011)
    assert own["frames"][0]["module"] == "libdamaged.so"
    assert own["complete"] == (section != ".eh_frame")
    assert held_by(report, "queue::submit()") == (70002, 1)


def test_a_debug_link_cannot_lead_to_a_fifo_or_out_of_its_folder(tmp_path):
    program = build("family.c")
    (tmp_path / "bin").mkdir()
    os.mkfifo(tmp_path / "bin/secret")
    shutil.copy(program, tmp_path / "secret")
    (tmp_path / "link").write_bytes(b"../secret\0\0\0\0\0\0\0")
    link = f"--add-section=.gnu_debuglink={tmp_path}/link"
    subprocess.run(["objcopy", "--strip-all", link, program, tmp_path / "bin/daemon"], check=True)
    report = trace_heap(tmp_path / "bin/daemon")
    assert len(report["stacks"]) > 10
    assert stacks_with(report, "by_malloc") == []


@pytest.mark.parametrize(
    ("size", "names"), [(2**20, ["plugin_inner", "plugin_work"]), (2**25, [None, None])]
)
def test_a_file_that_is_cut_short_during_the_trace(tmp_path, size, names):
    """A small one was copied in time."""
    plugin = shutil.copy(library("plugin.c", "libplugin.so"), tmp_path / "libgone.so")
    os.truncate(plugin, size)
    code = announcing("tracer.recording.stacks.modules", "Modules", "_add")
    with (
        Target(build("reloads.c"), plugin) as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid, code=code) as tracer,
    ):
        target.proceed("done")
        tracer.wait_for("libgone.so")
        os.truncate(plugin, 0)
        (stack,) = (each for each in tracer.report()["stacks"] if each["count"] == 1009)
    assert functions(stack["frames"])[:3] == [*names, "main"]


def test_full_tables_give_counted_drops_and_no_false_loss(monkeypatch):
    create = programs.Programs.create_map
    small = {"blocks": 500, "origins": 3}
    monkeypatch.setattr(
        programs.Programs,
        "create_map",
        lambda self, name, _=None: create(self, name, small.get(name)),
    )
    with Target(build("lost.c")) as target:
        tracing = HeapInvestigation(HeapOptions(older=0))
        tracing.add(Process(target.pid))
        tracing.start()
        target.proceed("done")
        tracing.stop()
        capture = tracing.capture(Run(0, 1, Host("", "", ""), ()))
        tracing.close()
    dropped = capture.run.dropped
    assert dropped.allocations > 600
    assert dropped.stacks > 600
    assert sum(holder.count for holder in capture.holders if holder.source == "heap") == 500
    # The first 121 blocks are the lost ones. The rest of the table is a list that is kept.
    assert sum(holder.lost_count or 0 for holder in capture.holders) == 121
