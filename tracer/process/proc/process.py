"""A live process, as /proc shows it."""

import contextlib
import fcntl
import os
import re
import select
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.capture.model.processes import ProcessInfo
from tracer.kernel.uapi import PidfdInfo
from tracer.libc import pidfd_open, system_call
from tracer.structures import word_pairs

_PF_FORKNOEXEC = 0x00000040
_PF_KTHREAD = 0x00200000
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
DELETED = " (deleted)"


def read_text(path: Path) -> str:
    """Reads a /proc file, in which names are bytes that the process chose."""
    return os.fsdecode(path.read_bytes())


def all_pids() -> list[int]:
    return sorted(int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())


@dataclass(frozen=True)
class Stat:
    """The fields of /proc/PID/stat that memtrace uses."""

    name: str
    state: str
    parent: int
    flags: int
    page_faults: int
    cpu_seconds: float
    threads: int
    start_time: float
    # Where the stack pointer was at exec.
    stack_start: int
    # Of a zombie.
    wait_status: int

    @classmethod
    def read(cls, folder: Path) -> Stat:
        head, _, tail = read_text(folder / "stat").rpartition(") ")
        fields, ticks = tail.split(), os.sysconf("SC_CLK_TCK")
        return cls(
            name=head.partition("(")[2],
            state=fields[0],
            parent=int(fields[1]),
            flags=int(fields[6]),
            page_faults=int(fields[7]) + int(fields[9]),
            cpu_seconds=(int(fields[11]) + int(fields[12])) / ticks,
            threads=int(fields[17]),
            start_time=int(fields[19]) / ticks,
            stack_start=int(fields[25]),
            wait_status=int(fields[49]),
        )

    @property
    def is_kernel_thread(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def has_execed(self) -> bool:
        return not self.flags & _PF_FORKNOEXEC

    @property
    def is_dead(self) -> bool:
        return self.state in "ZX"


def children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        with contextlib.suppress(OSError):
            children.setdefault(Stat.read(Path(f"/proc/{pid}")).parent, []).append(pid)
    return children


def descendants(root: int) -> list[tuple[int, int, int]]:
    """Each one's pid, parent and generation. memtrace may itself be one, and is left out."""
    children, found = children_by_parent(), [(root, 0, 0)]
    for parent, _, generation in found:
        brood = children.pop(parent, ())
        found += [(pid, parent, generation + 1) for pid in brood if pid != os.getpid()]
    return found[1:]


def cpu_seconds(pid: int) -> float:
    """Reads the process's CPU clock, which is exact and far cheaper than /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def read_status(folder: Path) -> dict[str, str]:
    return dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", read_text(folder / "status"), re.MULTILINE))


def read_in_ipc_namespace(folder: Path, path: Path) -> str:
    """As that task would see it. Only a thread that ends afterwards enters the namespace."""

    def read() -> str:
        with (folder / "ns/ipc").open("rb") as namespace:
            system_call(SYSTEM_CALLS["setns"], namespace.fileno(), 0)
        return read_text(path)

    if (folder / "ns/ipc").samefile("/proc/self/ns/ipc"):
        return read_text(path)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read).result()


def own_id(folder: Path) -> int:
    """The id that a task knows itself by, which is another one in a container."""
    return int(read_status(folder).get("NSpid", folder.name).split()[-1])


class Process:
    """Every method raises OSError once the process is gone."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.folder = Path(f"/proc/{pid}")
        # Readable once the process has ended, and never confused by a reused pid.
        self.exit_fd = pidfd_open(pid)
        self._wait_status: int | None = None
        self.name = self.read_name()
        self.start_time = Stat.read(self.folder).start_time

    def __str__(self) -> str:
        return f"{self.name} ({self.pid})"

    def __del__(self) -> None:
        if hasattr(self, "exit_fd"):
            os.close(self.exit_fd)

    @property
    def info(self) -> ProcessInfo:
        return ProcessInfo(self.pid, self.name)

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_time

    @property
    def has_exited(self) -> bool:
        return self.wait_for_exit(0)

    def wait_for_exit(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.exit_fd, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def wait_status(self) -> int | None:
        """How it ended, if the kernel tells in time: of a zombie, or from Linux 6.15 of any."""
        if self._wait_status is None:
            self._wait_status = self._read_wait_status()
        return self._wait_status

    def _read_wait_status(self) -> int | None:
        with contextlib.suppress(OSError):
            stat = Stat.read(self.folder)
            if stat.is_dead and stat.start_time == self.start_time and self.has_exited:
                return stat.wait_status
        with contextlib.suppress(OSError):
            info = PidfdInfo(mask=_PIDFD_INFO_EXIT)
            fcntl.ioctl(self.exit_fd, _PIDFD_GET_INFO, info)
            return int(info.exit_code) if info.mask & _PIDFD_INFO_EXIT else None
        return None

    def read_name(self) -> str:
        """The kernel's name for it, made whole again if that was cut from the executable's."""
        name = Stat.read(self.folder).name
        with contextlib.suppress(OSError):
            executable = self.executable().name
            if len(name) == 15 and executable.startswith(name):
                return executable
        return name

    def threads(self) -> list[int]:
        return sorted(int(entry.name) for entry in os.scandir(self.folder / "task"))

    def children(self) -> list[int]:
        found: list[int] = []
        for tid in self.threads():
            with contextlib.suppress(OSError):
                found += map(int, read_text(self.folder / f"task/{tid}/children").split())
        return found

    def live_threads(self) -> list[int]:
        """Returns the threads that have not exited.

        A main thread can exit while the others go on.
        """
        live = []
        for tid in self.threads():
            with contextlib.suppress(OSError):
                if not Stat.read(self.folder / f"task/{tid}").is_dead:
                    live.append(tid)
        return live

    def live_thread(self) -> int:
        """The main thread, or another if that has exited and taken /proc/PID's view with it."""
        if not self.has_exited:
            if not Stat.read(self.folder).is_dead:
                return self.pid
            for tid in self.live_threads():
                return tid
        raise ProcessLookupError(f"process {self.pid} has exited")

    def live_folder(self) -> Path:
        return Path(f"/proc/{self.live_thread()}")

    def executable(self) -> Path:
        return Path(str((self.live_folder() / "exe").readlink()).removesuffix(DELETED))

    def arguments(self) -> list[str]:
        return read_text(self.live_folder() / "cmdline").split("\0")[:-1]

    def auxiliary_vector(self) -> dict[int, int]:
        vector = (self.live_folder() / "auxv").read_bytes()
        return word_pairs(vector)

    def read(self, address: int, size: int) -> bytes:
        with (self.live_folder() / "mem").open("rb", buffering=0) as memory:
            if 0 <= address < 2**63 - size:
                data = os.pread(memory.fileno(), size, address)
                if len(data) == size:
                    return data
        raise OSError(f"cannot read {size} bytes at {address:#x} in process {self.pid}")

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")


def any_thread_has(process: Process, key: str) -> bool:
    """Whether some thread's status gives the key a value other than 0."""
    for tid in process.threads():
        with contextlib.suppress(OSError):
            if read_status(process.folder / f"task/{tid}").get(key, "0") != "0":
                return True
    return False


def is_confined(process: Process) -> bool:
    return any_thread_has(process, "Seccomp")
