"""Whatever limits what a report may claim."""

import enum
from dataclasses import dataclass

from tracer.capture.model.choice import Choice
from tracer.capture.model.processes import ProcessInfo


class CaveatKind(Choice):
    """render/caveat_words.py has the words for each, and so shows which details it takes."""

    # Notes: what the reader must know to trust a report.
    NOT_TRACED = enum.auto()
    NO_LONGER_TRACED = enum.auto()
    NOT_SETTLED = enum.auto()
    MORE_NOTES = enum.auto()
    EXEC_FREED = enum.auto()
    EXECS_NOT_LISTED = enum.auto()
    SAVED_POINTER = enum.auto()
    CALLS_NOT_RESTORED = enum.auto()
    PROBES_MOVED = enum.auto()
    HAS_LEAK_SANITIZER = enum.auto()
    STOPPED_EARLY = enum.auto()
    FAULTS_NOT_TRACED = enum.auto()
    CHILDREN_NOT_LISTED = enum.auto()
    NOT_ELF = enum.auto()
    DAMAGED_DEBUG_INFO = enum.auto()
    FILE_OVERWRITTEN = enum.auto()
    NO_ROOM_FOR_TABLE = enum.auto()
    STREAM_NOT_READ = enum.auto()
    NO_ROOM_FOR_BLOCKS = enum.auto()
    NO_ROOM_FOR_STACKS = enum.auto()
    NO_ROOM_FOR_FINDINGS = enum.auto()
    FROM_CORE = enum.auto()
    FILES_NOT_FOUND = enum.auto()
    MEMORY_NOT_DUMPED = enum.auto()

    # Gaps: what a trace did not cover.
    NOT_TRACED_TO_END = enum.auto()
    LATE = enum.auto()
    OLDER_CHILDREN = enum.auto()
    CHILDREN_NOT_FOLLOWED = enum.auto()
    CHILDREN_NOT_WATCHED = enum.auto()
    UNTRACED_CHILDREN = enum.auto()
    BUSY_CHILDREN = enum.auto()
    NO_ALLOCATION = enum.auto()
    NOT_READ = enum.auto()

    # Signs of heap activity that was not seen.
    CALLS_AROUND_GATE = enum.auto()
    UNSEEN_ALLOCATIONS = enum.auto()
    UNSEEN_FREES = enum.auto()
    GREW_WHILE_FREEING = enum.auto()
    ALLOCATOR_GREW = enum.auto()
    MEMORY_GREW = enum.auto()

    # Why a process was not scanned.
    SCAN_TURNED_OFF = enum.auto()
    NOT_FINAL = enum.auto()
    SCAN_INTERRUPTED = enum.auto()
    HAS_EXITED = enum.auto()
    CALLED_EXEC = enum.auto()
    WAS_KILLED = enum.auto()
    OOM_KILLED = enum.auto()
    PROBES_REMOVED = enum.auto()
    PROBES_SILENT = enum.auto()
    EVENTS_DROPPED = enum.auto()
    FREE_AROUND_GATE = enum.auto()
    SANITIZER_FORBIDS = enum.auto()
    TOO_MANY_POINTERS = enum.auto()
    POINTERS_MOVE = enum.auto()
    DEBUGGER_ATTACHED = enum.auto()
    THREAD_WOKE = enum.auto()
    THREAD_NOT_STOPPED = enum.auto()
    THREADS_TOO_FAST = enum.auto()

    # Doubts: why the blocks with no pointer are not called lost.
    MAYBE_FREED = enum.auto()
    UNREAD_PAGES = enum.auto()
    UNREAD_DEVICE = enum.auto()
    UNREAD_MAPPING = enum.auto()
    UNREAD_FILE = enum.auto()
    UNREAD_LARGE_FILES = enum.auto()
    UNREAD_LARGE_QUEUES = enum.auto()
    UNREAD_PIPE = enum.auto()
    UNREAD_SOCKET = enum.auto()
    UNREAD_IO_URING = enum.auto()
    UNREAD_CLOSED_IO_URING = enum.auto()
    UNREAD_SENT_DESCRIPTORS = enum.auto()
    UNREAD_THREAD_DESCRIPTORS = enum.auto()
    UNREAD_SIGNALS = enum.auto()
    UNREAD_AIO = enum.auto()
    UNREAD_MESSAGE_QUEUE = enum.auto()
    UNREAD_SYSTEM_V_QUEUE = enum.auto()
    UNREAD_REGISTERS = enum.auto()
    MAYBE_SIGNAL_STACK = enum.auto()
    DAMAGED_FREE_LIST = enum.auto()

    # What a census lacks.
    CORE_CUT_SHORT = enum.auto()
    CORE_LACKS_MEMORY = enum.auto()
    CORE_LACKS_NOTES = enum.auto()
    WALK_INCOMPLETE = enum.auto()
    OTHER_ALLOCATOR = enum.auto()
    UNKNOWN_ALLOCATOR = enum.auto()
    GO_HEAP = enum.auto()

    # Why a Go heap cannot be read.
    GO_NOT_STARTED = enum.auto()
    GO_TOO_OLD = enum.auto()
    GO_UNKNOWN_RUNTIME = enum.auto()
    GO_UNKNOWN_PROFILE = enum.auto()
    GO_PROFILING_OFF = enum.auto()

    # Why --check cannot pass. The first two are followed by another caveat.
    NOT_SCANNED = enum.auto()
    HAS_UNPROVEN_BLOCKS = enum.auto()
    CUT_SHORT = enum.auto()
    HAS_DROPS = enum.auto()
    TOO_SHORT = enum.auto()
    YOUNG_LOSSES = enum.auto()
    ONLY_PROFILE = enum.auto()

    # From a capture of format 1, which had only the words.
    VERBATIM = enum.auto()


@dataclass(frozen=True)
class Caveat:
    """One limit of a report, with the details that its kind takes."""

    kind: CaveatKind
    process: ProcessInfo | None = None
    # A file, a descriptor or a thread; or the message of an error.
    name: str = ""
    figures: tuple[float, ...] = ()
