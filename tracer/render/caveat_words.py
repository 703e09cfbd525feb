"""The words for each kind of caveat. A note is a sentence, and the rest complete "because ..."."""

import string
from collections.abc import Callable
from typing import Any

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.units import counted, format_duration, format_size

# {0} and {1} are its figures. After the colon stands one of _FORMATS, or the noun that is counted.
_TEMPLATES = {
    CaveatKind.NOT_TRACED: "Not traced: {name}",
    CaveatKind.NO_LONGER_TRACED: "No longer traced: {name}",
    CaveatKind.NOT_SETTLED: (
        "{process} keeps calling exec, or is still loading its libraries. It is traced once it "
        "settles."
    ),
    CaveatKind.MORE_NOTES: "{0:more note} of these kinds came later.",
    CaveatKind.EXEC_FREED: ("{process} called exec, which freed the {0:size} that it held."),
    CaveatKind.EXECS_NOT_LISTED: "Less was held at {0:more exec}, and is not listed.",
    CaveatKind.SAVED_POINTER: (
        "{name} keeps a pointer to an allocation function. --fast does not see the calls "
        "through it; --sample does."
    ),
    CaveatKind.CALLS_NOT_RESTORED: (
        "The calls of {name} could not be changed back. They go on through the gate, which then"
        " only passes them on."
    ),
    CaveatKind.PROBES_MOVED: (
        "The probes of {process} were bound to a thread that exited. Its calls went unseen for "
        "a moment, until they were bound to another."
    ),
    CaveatKind.HAS_LEAK_SANITIZER: (
        "{process} has LeakSanitizer, which fails under ptrace. So it is not scanned as it "
        "exits, and its children are not followed."
    ),
    CaveatKind.STOPPED_EARLY: (
        "Tracing stopped early: it took {0:share} of the time that {process} had, at {1:number}"
        " allocations a second."
    ),
    CaveatKind.FAULTS_NOT_TRACED: "Page faults were not traced to the end: {name}",
    CaveatKind.CHILDREN_NOT_LISTED: (
        "{0:child/children} exited with nothing lost, and are not listed."
    ),
    CaveatKind.NOT_ELF: "{name} could not be read as ELF.",
    CaveatKind.DAMAGED_DEBUG_INFO: "{name} has damaged debug information.",
    CaveatKind.FILE_OVERWRITTEN: "{name} was overwritten, so its older frames have no names.",
    CaveatKind.NO_ROOM_FOR_TABLE: "{name} has no room for its unwind table.",
    CaveatKind.STREAM_NOT_READ: ("The output was not being read, so the stream lacks {0:call}."),
    CaveatKind.NO_ROOM_FOR_BLOCKS: "The capture had no room for the addresses of {0:block}.",
    CaveatKind.NO_ROOM_FOR_STACKS: "The capture had no room for {0:stack}, with {1:size}.",
    CaveatKind.NO_ROOM_FOR_FINDINGS: "The capture had no room for {0:finding}.",
    CaveatKind.NOT_TRACED_TO_END: "{process} was not traced to the end",
    CaveatKind.LATE: (
        "memtrace was late for {0:fork or exec/forks or execs}, and calls just after went unseen"
    ),
    CaveatKind.OLDER_CHILDREN: ("{process} had {0:child/children} from before the trace (add -f)"),
    CaveatKind.CHILDREN_NOT_FOLLOWED: "the children of {process} were not followed",
    CaveatKind.CHILDREN_NOT_WATCHED: "the children of {process} were not watched (add -f)",
    CaveatKind.UNTRACED_CHILDREN: "{0:child/children} ran untraced (add -f)",
    CaveatKind.BUSY_CHILDREN: (
        "{process} has {0:child/children}, which took {1:duration} of CPU time and grew by "
        "{2:size} (add -f)"
    ),
    CaveatKind.NO_ALLOCATION: "the probes saw no allocation",
    CaveatKind.NOT_READ: "one process was left out ({name})",
    CaveatKind.CALLS_AROUND_GATE: "--fast misses calls in {name} (use --sample)",
    CaveatKind.UNSEEN_ALLOCATIONS: (
        "{process} allocates by a path that memtrace does not see, and frees those blocks"
    ),
    CaveatKind.UNSEEN_FREES: "{process} frees by a path that memtrace does not see",
    CaveatKind.GREW_WHILE_FREEING: (
        "{process} grew while memtrace saw {0:free} and {1:allocation}"
    ),
    CaveatKind.ALLOCATOR_GREW: (
        "the allocator of {process} took {0:size} for calls that memtrace did not see"
    ),
    CaveatKind.MEMORY_GREW: (
        "the private memory of {process} grew by {0:size}, and the calls that memtrace saw "
        "explain {1:size}"
    ),
    CaveatKind.SCAN_TURNED_OFF: "of --no-scan",
    CaveatKind.NOT_FINAL: "only the final report is scanned",
    CaveatKind.SCAN_INTERRUPTED: "the scan was interrupted",
    CaveatKind.HAS_EXITED: (
        "it has exited. A command that memtrace launches is scanned as it exits"
    ),
    CaveatKind.CALLED_EXEC: "it called exec",
    CaveatKind.WAS_KILLED: "it was killed, and what is killed must go at once",
    CaveatKind.OOM_KILLED: "the OOM killer took its memory",
    CaveatKind.PROBES_REMOVED: (
        "tracing was cut short, and a block that was freed since could look lost"
    ),
    CaveatKind.PROBES_SILENT: (
        "its probes fell silent, and a block that was freed could look lost"
    ),
    CaveatKind.EVENTS_DROPPED: ("events were dropped, and a block that was freed could look lost"),
    CaveatKind.FREE_AROUND_GATE: (
        "it can call free through a pointer, around the gate; use --sample"
    ),
    CaveatKind.SANITIZER_FORBIDS: "LeakSanitizer fails under ptrace",
    CaveatKind.TOO_MANY_POINTERS: "it holds more pointers than memtrace has room for",
    CaveatKind.POINTERS_MOVE: ("its threads move pointers about too fast to be sure; try --pause"),
    CaveatKind.DEBUGGER_ATTACHED: "a debugger is attached, so it cannot be paused",
    CaveatKind.THREAD_WOKE: "a thread woke from I/O during the pause; try again",
    CaveatKind.THREAD_NOT_STOPPED: "one of its threads did not stay stopped",
    CaveatKind.THREADS_TOO_FAST: "it starts or wakes threads faster than they can be paused",
    CaveatKind.MAYBE_FREED: ("they may have been freed by a path that memtrace does not see"),
    CaveatKind.UNREAD_PAGES: "{0:size} of its memory, from {1:address}, could not be read",
    CaveatKind.UNREAD_DEVICE: "its mapping of the device {name} could not be read",
    CaveatKind.UNREAD_MAPPING: "its mapping of {name} could not be read",
    CaveatKind.UNREAD_FILE: "the file at its descriptor {name} could not be read",
    CaveatKind.UNREAD_LARGE_FILES: "its files, past the first {0:size}, could not be read",
    CaveatKind.UNREAD_LARGE_QUEUES: "its queues, past the first {0:size}, could not be read",
    CaveatKind.UNREAD_PIPE: "the pipe at its descriptor {name} could not be read",
    CaveatKind.UNREAD_SOCKET: "the socket at its descriptor {name} could not be read",
    CaveatKind.UNREAD_IO_URING: "the io_uring at its descriptor {name} could not be read",
    CaveatKind.UNREAD_CLOSED_IO_URING: "an io_uring that has no descriptor could not be read",
    CaveatKind.UNREAD_SENT_DESCRIPTORS: (
        "the descriptors on their way through its socket {name} could not be read"
    ),
    CaveatKind.UNREAD_THREAD_DESCRIPTORS: "the descriptors of its thread {name} could not be read",
    CaveatKind.UNREAD_SIGNALS: "its signals could not be read",
    CaveatKind.UNREAD_AIO: "its AIO requests could not be read",
    CaveatKind.UNREAD_MESSAGE_QUEUE: (
        "the message queue at its descriptor {name} could not be read"
    ),
    CaveatKind.UNREAD_SYSTEM_V_QUEUE: "the System V message queue {name} could not be read",
    CaveatKind.UNREAD_REGISTERS: "the registers of its thread {name} could not be read",
    CaveatKind.MAYBE_SIGNAL_STACK: "a thread's stack for signals cannot be told without root",
    CaveatKind.DAMAGED_FREE_LIST: "a list of free blocks is damaged, and they may be on it",
    CaveatKind.CORE_CUT_SHORT: "the core is cut short, and lacks its last {0:size}",
    CaveatKind.CORE_LACKS_MEMORY: (
        "the core lacks the process's private memory (see coredump_filter in `man core`)"
    ),
    CaveatKind.CORE_LACKS_NOTES: "the core lacks its list of threads and files",
    CaveatKind.WALK_INCOMPLETE: "a part of glibc's heap could not be walked",
    CaveatKind.OTHER_ALLOCATOR: "the blocks of {name} were not walked",
    CaveatKind.UNKNOWN_ALLOCATOR: "no heap of glibc was found, so no blocks were walked",
    CaveatKind.GO_HEAP: "Go's objects were not walked",
    CaveatKind.FROM_CORE: (
        "A core does not tell which pages were resident, and has no pointer that only the kernel "
        "held, as in a pipe or in epoll."
    ),
    CaveatKind.FILES_NOT_FOUND: (
        "Names are missing, because no file has the core's build id of {name}. Give the folder "
        "that has them with --debug-dir."
    ),
    CaveatKind.MEMORY_NOT_DUMPED: (
        "{0:size} of writable memory is not in the core. It was unused, or left out on purpose."
    ),
    CaveatKind.GO_NOT_STARTED: "the program ended before its runtime had started",
    CaveatKind.GO_TOO_OLD: (
        "its runtime is older than Go 1.18, or has a layout that memtrace does not know"
    ),
    CaveatKind.GO_UNKNOWN_RUNTIME: "its runtime has a layout that memtrace does not know",
    CaveatKind.GO_UNKNOWN_PROFILE: "its profile does not have the layout that memtrace knows",
    CaveatKind.GO_PROFILING_OFF: (
        "heap profiling is off in it. Go's linker turns that off in a program that never reads "
        "the profile, as importing net/http/pprof would"
    ),
    CaveatKind.NOT_SCANNED: "{process} was not scanned for lost memory, because",
    CaveatKind.HAS_UNPROVEN_BLOCKS: "{process} has blocks with no pointer, and",
    CaveatKind.CUT_SHORT: "tracing was cut short (use --fast, or --max-overhead off)",
    CaveatKind.HAS_DROPS: "some of what happened was dropped",
    CaveatKind.TOO_SHORT: "a trace under {0:number} s cannot tell growth",
    CaveatKind.YOUNG_LOSSES: (
        "{process} lost blocks that are too young to be shown (use --older 0)"
    ),
    CaveatKind.ONLY_PROFILE: (
        "the heap of {process} is known from a profile, which tells nothing of loss"
    ),
    CaveatKind.VERBATIM: "{name}",
}
_FORMATS: dict[str, Callable[[float], str]] = {
    "size": format_size,
    "duration": format_duration,
    "share": "{:.0%}".format,
    "number": "{:,.0f}".format,
    "address": lambda value: hex(int(value)),
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        return counted(int(value), *format_spec.split("/")) if format_spec else str(value)


def describe_caveat(*caveats: Caveat) -> str:
    """Returns their words, in a row. A figure that a damaged capture lacks reads as 0."""
    return " ".join(
        _Formatter().format(
            _TEMPLATES[each.kind], *each.figures, 0, 0, process=each.process, name=each.name
        )
        for each in caveats
    )
