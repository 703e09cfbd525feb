"""Programs with a known fault, or with none, and what the first finding must say of each.

The tests run them, and `scripts/bench diagnosis` prints them as a table. Each program is our own.
Where a case names a public report, it has the fault that the report describes.
"""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from harness import PRELOADS, Target, Tracer, build, build_go

SECONDS = 6


@dataclass(frozen=True)
class Case:
    """One program, how it is traced, and the right answer."""

    name: str
    # Returns the command. It says "ready", and starts at the next line of input.
    command: object
    # None for a healthy program.
    cause: str | None = None
    # More members of the first finding.
    expected: dict = field(default_factory=dict)
    report: str = ""
    options: tuple = ("leaks",)
    allocator: str = "glibc"
    # In bytes a second, where the program sets it.
    rate: float | None = None

    def __str__(self):
        extras = (*self.options[self.options[0] == "leaks" :], *{self.allocator} - {"glibc"})
        return " ".join((self.name, *extras))

    def grade(self, document):
        """Returns "right"; "misleading" for a wrong claim; or "missed" for too little."""
        if not document["findings"]:
            return (
                "right"
                if not self.cause
                else "misleading"
                if "steady" in document["summary"]
                else "missed"
            )
        first = document["findings"][0]
        wrong = {key for key, value in self.expected.items() if first[key] != value}
        rate = first["bytes_per_hour"]
        if self.rate and rate and not 0.6 < rate / 3600 / self.rate < 1.6:
            return "misleading"
        if first["cause"] != self.cause or any(first[key] for key in wrong):
            return "misleading"
        return "missed" if wrong else "right"


def in_c(name, cause=None, function=None, source="faults.c", **more):
    expected = {
        key: more.pop(key) for key in ("held_by", "type", "is_cycle", "part") if key in more
    }
    expected |= {"function": function} if function else {}
    return Case(name, lambda: (build(source), name), cause, expected, **more)


def in_cpp(name, cause, function, **more):
    return in_c(name, cause, function, "faults.cpp", **more)


def script(runtime, *command, **more):
    return Case(runtime, lambda: command, "runtime", {"runtime": runtime}, **more)


PYTHON = """
import time
tasks = {}
input("ready\\n")
while True:
    tasks[len(tasks)] = [{f"task/{n}"} for n in range(100)]
    time.sleep(0.01)
"""
RUBY = """
log = []
puts "ready"; $stdout.flush; $stdin.gets
loop { 1000.times { |n| log << "line #{n}" }; sleep 0.01 }
"""
NODE = """
const cache = new Map();
console.log("ready");
process.stdin.once("data", () => setInterval(() => {
    for (let i = 0; i < 300; i++) cache.set(cache.size, {name: "v" + i, list: [i, i, i]});
}, 10));
"""
JAVA = """
public class Keeper {
    static java.util.List<byte[]> kept = new java.util.ArrayList<>();
    public static void main(String[] arguments) throws Exception {
        System.out.println("ready");
        System.in.read();
        for (;; Thread.sleep(10)) kept.add(new byte[100000]);
    }
}
"""


def java():
    (source := Path(tempfile.mkdtemp()) / "Keeper.java").write_text(JAVA)
    return "java", source


FAST, RSS = ("leaks", "--fast"), ("rss",)
FAULTS = [
    in_c("error-path", "lost", "reject_request", rate=23_333),
    in_c("getaddrinfo", "lost", "resolve_peer", report="dermesser/libsocket#47"),
    in_c("regcomp", "lost", "match_rule", report="OpenPrinting/pappl-retrofit#31"),
    in_c("getifaddrs", "lost", "list_interfaces", report="rakshasa/libtorrent#128"),
    in_c("scandir", "lost", "list_devices", report="pkoutoupis/rapiddisk#129"),
    in_c("tree", "lost", "parse_config", rate=341_600),
    in_c("wrapper", "lost", "log_denial", rate=90_000),
    in_c("copies", "lost", "note_event"),
    in_c("earlier-loss", "lost", "reject_request", rate=23_333),
    in_c("old-loss", "lost"),
    in_cpp(
        "cycle",
        "lost",
        "accept_client()",
        type="Session",
        is_cycle=True,
        report="Corvusoft/restbed#85",
    ),
    in_cpp("namespace", "lost", "core::parse_frame()"),
    in_c("sessions", "growing", "open_session", held_by="sessions", rate=341_600),
    in_c("earlier-sessions", "growing", "open_session", held_by="sessions", rate=341_600),
    in_c("one-loss", "growing", "open_session", rate=341_600),
    in_c("slow-reader", "growing", "queue_reply", rate=241_600, report="tmux/tmux#5565"),
    in_c(
        "doubling",
        "growing",
        "append_output",
        held_by="output_buffer",
        rate=2e6,
        report="Qihoo360/evpp#6",
    ),
    in_c("steps", "growing", "load_batch", held_by="history", rate=2.35e6),
    in_c("many-paths", "growing", "remember", held_by="history", rate=200_000),
    in_c("cache-and-audit", "growing", "audit", held_by="audit_trail", rate=60_000),
    in_c("cache-and-its-twin", "growing", "audit", held_by="audit_trail", rate=300_000),
    in_c("cache-and-its-twin", "growing", "audit", rate=300_000, allocator="jemalloc"),
    in_c("cache-and-a-slow-twin", "growing", "audit", rate=100_000, allocator="jemalloc"),
    in_c("resizing", "growing", "extend_log", rate=500_000),
    in_c("after-warm-up", "growing", "audit", rate=100_000),
    in_c("in-a-thread", "growing", part="used", options=RSS),
    in_c("mappings", "growing", "map_buffer", rate=6.55e6),
    in_c("pool", "growing", rate=4e6),
    in_cpp(
        "jobs",
        "growing",
        "finish_job(long)",
        held_by="finished_jobs",
        type="Job",
        report="cylc/cylc-flow#3484",
    ),
    in_cpp("labels", "growing", "count_request(long)", held_by="metrics"),
    in_cpp("vector", "growing", "record_latency()", held_by="latencies", rate=1.6e6),
    in_c("arenas", "fragmentation", "decode_reply", report="amule-org/amule#1095"),
    in_c("raw-mappings", "unexplained", part="anonymous", rate=6.55e6),
    in_c("untouched-blocks", "unexplained", part="used", rate=4e6),
    in_c("segments", "shared", rate=6.55e6),
    in_c("steps", "growing", "load_batch", rate=2.35e6, options=FAST),
    in_c("sessions", "growing", part="used", rate=341_600, options=RSS),
    in_c("raw-mappings", "growing", "grow", rate=6.55e6, options=(*RSS, "--stacks")),
    in_c("arenas", "fragmentation", options=RSS),
    Case("go", lambda: (build_go(package="./faults"),), "growing", {"function": "main.saveReply"}),
    script("python", "/usr/bin/python3", "-c", PYTHON, report="cylc/cylc-flow#3484"),
    script("ruby", "ruby", "-e", RUBY),
]
# These cost so much to trace that the guard takes the probes off.
BUSY_FAULTS = [
    in_c("busy-loss", "lost", "reject_request"),
    in_c("busy-sessions", "growing", "open_session", held_by="sessions", rate=341_600),
    in_c("busy-sessions", "growing", allocator="jemalloc"),
]
# These need runtimes that the tests do not install.
MORE_FAULTS = [
    script("v8", "node", "-e", NODE),
    Case("jvm", java, "runtime", {"runtime": "jvm"}),
]
HEALTHY = [
    in_c("cache"),
    in_c("cache", allocator="jemalloc"),
    in_c("cache", options=FAST),
    in_c("cache", options=(*FAST, "--sample", "16k")),
    in_c("varied-cache"),
    in_c("warm-up"),
    in_c("trickle"),
    in_c("reserving"),
    in_c("batches"),
    in_c("segment"),
    in_c("segment", options=RSS),
]


def trace_together(cases):
    """Returns the JSON report of each. They mostly sleep, so they share the same seconds."""
    with contextlib.ExitStack() as stack:
        targets = [
            stack.enter_context(
                Target(*each.command(), env=os.environ | {"LD_PRELOAD": PRELOADS[each.allocator]})
            )
            for each in cases
        ]
        tracers = []
        for case, target in zip(cases, targets, strict=True):
            options = (*case.options, "--json", "-d", SECONDS, "-p", target.pid)
            tracers.append(stack.enter_context(Tracer(*options)))
            print(file=target.process.stdin, flush=True)
        return [json.loads(each.wait()) for each in tracers]
