"""What other tools say about the same programs."""

import json
import re

from harness import output_of

_GDB_SCRIPT = """
import json
gdb.execute("set backtrace past-main on")
gdb.execute("handle all nostop noprint pass")
gdb.execute("break main")
gdb.execute("run")
gdb.execute("break *malloc if $rdi > 70000 && $rdi < 70100")
stacks = {}
gdb.execute("continue")
while gdb.selected_inferior().pid:
    size, frame, frames = int(gdb.parse_and_eval("$rdi")), gdb.newest_frame(), []
    while frame.type() == gdb.INLINE_FRAME:
        frame = frame.older()
    while frame := frame.older():
        # gdb infers the frames that tail calls removed. They are not on the stack.
        if frame.type() != gdb.TAILCALL_FRAME:
            inlined = frame.type() == gdb.INLINE_FRAME
            frames.append((frame.name(), frame.find_sal().line or None, inlined, frame.pc() % 4096))
    stacks[size] = frames
    gdb.execute("continue")
print("STACKS", json.dumps(stacks))
"""


def gdb_stacks(tmp_path, *command):
    """The callers of each malloc of 70,001 to 70,099 bytes: name, line, inlined, page offset."""
    script = tmp_path / "stacks.py"
    script.write_text(_GDB_SCRIPT)
    result = output_of("gdb", "-nx", "-batch", "-x", script, "--args", *command)
    assert "STACKS" in result.stdout, result.stderr
    stacks = json.loads(result.stdout.partition("STACKS")[2])
    return {int(size): frames for size, frames in stacks.items()}


def valgrind_summary(*command, **options):
    """Bytes and blocks, by valgrind's label: "in use at exit", "definitely lost" and so on."""
    flags = ("--run-libc-freeres=no", "--run-cxx-freeres=no", "--leak-check=summary")
    # At its usual low addresses, a chance number can keep a large block.
    flags += ("--aspace-minaddr=0x200000000",)
    log = output_of("valgrind", *flags, *command, **options).stderr.replace(",", "")
    found = re.findall(r"== +([a-z ]+): (\d+) bytes in (\d+) blocks", log)
    assert found, log
    return {label: (int(size), int(count)) for label, size, count in found}


def pprof_top(profile, *options):
    """Each function's flat and cumulative bytes, as `go tool pprof` has them."""
    flags = ("-top", "-unit=B", "-nodefraction=0", "-symbolize=none", *options)
    result = output_of("go", "tool", "pprof", *flags, profile)
    rows = re.findall(
        r"^ *(\d+)B? +\S+% +\S+% +(\d+)B? +\S+% +(.*?)(?: \((?:partial-)?inline\))?$",
        result.stdout,
        re.M,
    )
    assert rows, result.stderr
    return {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


def readelf_rows(path):
    """Each row of each function, as a dict from the column's name."""
    for block in output_of("readelf", "-wNF", path).stdout.split("\n\n"):
        lines = block.strip().splitlines()
        if len(lines) > 2 and " FDE " in lines[0]:
            end = int(lines[0].rpartition("..")[2], 16)
            cells = (re.sub(r" \(\w+\)", "", line).split() for line in lines[2:])
            rows = {row[0]: dict(zip(lines[1].split(), row, strict=True)) for row in cells}
            yield from (row for row in rows.values() if int(row["LOC"], 16) < end)


def valgrind_lost(*command):
    summary = valgrind_summary(*command)
    parts = (summary.get(f"{kind} lost", (0, 0)) for kind in ("definitely", "indirectly"))
    return tuple(map(sum, zip(*parts, strict=True))), summary.get("indirectly lost", (0, 0))[0]
