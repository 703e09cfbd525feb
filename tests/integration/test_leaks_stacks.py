"""Stacks are whole, named, and equal to gdb's."""

import re
import shutil
import signal
import subprocess

import pytest
from harness import (
    Target,
    Tracer,
    build,
    functions,
    held_by,
    library,
    memtrace,
    output_of,
    report_of,
    stacks_with,
    trace_heap,
)
from witnesses import gdb_stacks


def by_size(report):
    return {stack["bytes"]: stack for stack in report["stacks"]}


def stacks_command(*flags):
    return build("stacks.cpp", *flags), library("plugin.c", "libplugin.so")


@pytest.fixture(scope="module")
def stacks():
    return by_size(trace_heap(*stacks_command()))


@pytest.mark.parametrize("flags", [(), ("-O0",), ("-O3", "-no-pie", "-fcf-protection")], ids=str)
def test_stacks_equal_gdbs(tmp_path, flags):
    expected = gdb_stacks(tmp_path, *stacks_command(*flags))
    found = by_size(trace_heap(*stacks_command(*flags)))
    assert sorted(expected) == list(range(70001, 70013))
    for size, frames in expected.items():
        ours = found[size]["frames"]
        assert found[size]["complete"], size
        # A frame with no name has the address of its call.
        returns = [(each["offset"] + (not each["function"])) % 4096 for each in ours]
        assert list(zip(returns, (each["inlined"] for each in ours), strict=True)) == [
            (offset, inlined) for _, _, inlined, offset in frames
        ], size
        for frame, (name, line, _, _) in zip(ours, frames, strict=True):
            if frame["module"] in ("stacks", "libplugin.so") and name.isidentifier():
                assert frame["function"].partition("(")[0] == name
                assert frame["line"] == line


@pytest.mark.parametrize("flags", [("-O3",), ("-gdwarf-4", "-gz"), ("-flto",)], ids=str)
def test_inlined_names_and_lines_equal_addr2lines(flags):
    """gdb gives some inlined calls the line of the statement before, so it is no witness here."""
    program, plugin = stacks_command(*flags)
    frames = by_size(trace_heap(program, plugin))[70003]["frames"]
    chain = [frame for frame in frames if frame["offset"] == frames[1]["offset"]]
    witness = output_of("addr2line", "-fiC", "-e", program, hex(chain[0]["offset"] - 1)).stdout
    lines = re.sub(r" \(discriminator \d+\)", "", witness).replace("> >", ">>").splitlines()
    assert len(chain) > 3
    assert [each["line"] for each in chain] == [int(at.rpartition(":")[2]) for at in lines[1::2]]
    assert chain[0]["function"].startswith(("std::__new_allocator<char>::", "__gnu_cxx::"))
    if "-flto" not in flags:
        assert functions(chain) == lines[::2]


def test_cpp_names_are_demangled(stacks):
    assert functions(stacks[70002]["frames"])[:3] == [
        "operator new(unsigned long)",
        "queue::submit()",
        "main",
    ]


def test_a_signal_frame_is_marked(stacks):
    assert functions(stacks[70006]["frames"])[2] == "<signal handler called>"


def test_a_stack_that_is_too_deep_says_so(stacks):
    assert stacks[60000]["complete"] is False
    assert stacks[60000]["cut"] == "too-deep"
    assert len(stacks[60000]["frames"]) == 128


def test_frames_that_cannot_be_unwound_say_why():
    report = trace_heap(build("odd_frames.c"))
    cuts = {stack["cut"]: stack["frames"] for stack in stacks_with(report, "allocate")}
    assert functions(cuts["no-unwind-info"]) == ["allocate", "without_unwind_rows"]
    assert cuts["generated-code"][1]["module"] == "[anonymous code]"
    assert functions(by_size(report)[61]["frames"])[:2] == ["queue::Queue::push", "queue::submit"]


def test_libraries_that_take_turns_at_one_address():
    first, second = (
        library("plugin.c", f"lib{name}.so", f"-DINNER={name}") for name in ("aa", "bb")
    )
    report = trace_heap(build("reloads.c"), first, second, first, second, first)
    assert held_by(report, "aa") == (302_700, 3027)
    assert held_by(report, "bb") == (201_800, 2018)
    assert len(stacks_with(report, "aa")) == 1
    assert all(stack["complete"] for stack in report["stacks"])


@pytest.mark.parametrize("options", [(), ("--fast", "--sample", 1)], ids=str)
def test_a_library_that_is_overwritten_in_place_and_loaded_again(tmp_path, options):
    path = tmp_path / "libjob.so"
    path.write_bytes(library("plugin.c", "libjob.so", "-DINNER=aa").read_bytes())
    with (
        Target("env", "PAUSE_BETWEEN=1", "SETTLE=1", build("reloads.c"), path, path) as target,
        Tracer("leaks", "--json", "-o", 0, *options, "-p", target.pid) as tracer,
    ):
        target.proceed("unloaded")
        path.write_bytes(library("plugin.c", "libjob.so", "-DINNER=bb", "-O0").read_bytes())
        target.proceed("done")
        report = tracer.report()
    assert held_by(report, "aa") == (100_900, 1009)
    assert held_by(report, "bb") == (100_900, 1009)
    assert all(stack["complete"] for stack in report["stacks"])


def test_addr2line_puts_a_stripped_frame_on_the_line_of_its_call(tmp_path):
    program, stripped = build("family.c"), tmp_path / "family"
    objcopy("--strip-all", program, stripped)
    named = report_of("leaks", "--", program)["stacks"]
    lines = {stack["frames"][0]["line"] for stack in named}
    text = memtrace("leaks", "-T", 100, "--", stripped).stdout
    offsets = re.findall(r"from family\+(0x\w+), by", text)
    found = output_of("addr2line", "-e", program, *offsets).stdout
    assert {int(each) for each in re.findall(r"family.c:(\d+)", found)} == lines
    # A call that ends its line returns into the next.
    after = output_of("addr2line", "-e", program, *(hex(int(each, 16) + 1) for each in offsets))
    assert after.stdout != found


def test_a_library_whose_address_is_taken_before_memtrace_looks():
    first, second = (
        library("plugin.c", f"lib{name}.so", f"-DINNER={name}") for name in ("aa", "bb")
    )
    with (
        Target("env", "KEEP_LAST=1", build("reloads.c"), first, second) as target,
        Tracer("leaks", "--json", "-o", 0, "-p", target.pid) as tracer,
    ):
        tracer.process.send_signal(signal.SIGSTOP)
        target.proceed("done")
        tracer.process.send_signal(signal.SIGCONT)
        report = tracer.report()
    assert held_by(report, "aa") == (100_900, 1009)


def test_a_library_that_is_loaded_just_before_exit():
    report = report_of("leaks", "--", *stacks_command())
    assert functions(by_size(report)[70011]["frames"])[:3] == [
        "plugin_inner",
        "plugin_work",
        "main",
    ]


def objcopy(*arguments):
    subprocess.run(["objcopy", *arguments], check=True)


def innermost(program):
    return by_size(trace_heap(program))[1313]["frames"][0]


def test_a_stripped_program_gets_offsets_and_no_nearby_name(tmp_path):
    program = build("family.c", "-rdynamic")
    objcopy("--strip-all", program, tmp_path / "stripped")
    frame = innermost(tmp_path / "stripped")
    assert frame["function"] is None
    assert frame["module"] == "stripped"
    named = output_of("addr2line", "-f", "-e", program, hex(frame["offset"] - 1))
    assert named.stdout.split()[0] == "by_malloc"


@pytest.mark.parametrize("flags", [(), ("-Wl,--build-id=none",)], ids=str)
def test_a_separate_debug_file_is_used_only_if_it_matches(tmp_path, flags):
    program, debug = build("family.c", *flags), tmp_path / "family.debug"
    objcopy("--only-keep-debug", "--compress-debug-sections", program, debug)
    objcopy("--strip-all", f"--add-gnu-debuglink={debug}", program, tmp_path / "stripped")
    frame = innermost(tmp_path / "stripped")
    assert frame["function"] == "by_malloc"
    assert frame["file"].rpartition("/")[2] == "family.c"

    objcopy("--only-keep-debug", build("threads.c", *flags), debug)
    assert innermost(tmp_path / "stripped")["function"] is None


def test_mini_debug_info(tmp_path):
    program, mini = build("family.c"), tmp_path / "mini"
    objcopy("--only-keep-debug", program, mini)
    objcopy("--strip-debug", mini)
    subprocess.run(["xz", mini], check=True)
    objcopy(
        "--strip-all", f"--add-section=.gnu_debugdata={mini}.xz", program, tmp_path / "stripped"
    )
    frame = innermost(tmp_path / "stripped")
    assert frame["function"] == "by_malloc"
    assert frame["line"] is None


def test_names_come_from_the_mapped_file_after_it_is_replaced(tmp_path):
    program = shutil.copy(build("family.c"), tmp_path / "daemon")
    with Target(program) as target:
        shutil.copy(build("threads.c"), tmp_path / "new")
        (tmp_path / "new").replace(program)
        with Tracer("leaks", "--json", "-o", 0, "-p", target.pid) as tracer:
            target.proceed("done")
            assert held_by(tracer.report(), "by_malloc") == (1313, 101)
