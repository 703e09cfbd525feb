"""The threads that the supervisor has seized, from the first of them until it lets all go.

ptrace can detach only from a stopped thread, and a stop may disturb a call. But the kernel detaches
from every thread, without waking it, when the tracer's own thread ends. So a session is one thread.
"""

import contextlib
import itertools
import math
import mmap
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path

from tracer.arch.cpu import SYSTEM_CALLS
from tracer.process.proc.address_space import AddressSpace
from tracer.process.proc.process import Process, Stat, read_status
from tracer.process.proc.threads import current_wait
from tracer.process.ptrace.holds import Hold, HoldPolicy, Reason
from tracer.process.ptrace.loading import LoaderProgress
from tracer.process.ptrace.signals import must_fault_untraced
from tracer.process.ptrace.thread import Thread
from tracer.process.ptrace.tracee import Event, Tracee, next_with_news
from tracer.process.ptrace.wakeups import AnyWakeups

_MAX_UNREAD_HOLDS = 10_000
_STOP_SECONDS = _GATHER_SECONDS = 1
_WATCH_SECONDS, _GATHER_POLL_SECONDS = 0.02, 0.002
_STOPS_IN_A_ROUND = 16
_TOGETHER_SECONDS = 30
# Some steps of a scan, such as the first naming of a stack, give no sign of life.
_LIMITS_FOR_A_SCAN = 6
_GONE = (ProcessLookupError, FileNotFoundError)
_numbers = itertools.count()


class TooSlow(Exception):
    """The threads did not stop in time, or the work did not fit into their pause."""


class Session:
    """memtrace calls the public methods, through a `PtraceSupervisor`."""

    def __init__(self, wakeups: AnyWakeups, owner: Process, signal_fd: int, news_fd: int) -> None:
        self._wakeups = wakeups
        self._owner = owner
        self._signal_fd = signal_fd
        self._news_fd = news_fd
        self._threads: dict[int, Thread] = {}
        self._supervised: dict[int, HoldPolicy] = {}
        self._holds: dict[int, Hold] = {}
        self._unread: deque[Hold] = deque()
        self._overflows = 0
        self._pause: Hold | None = None
        # By pid: since when some of its threads have waited at their exit for the others.
        self._exiting: dict[int, float] = {}
        # A launched command that has yet to run any code of its own.
        self._unstarted: int | None = None
        self._leaving_since = math.inf
        self._next_watch = 0.0

    def supervise(self, pid: int, how: HoldPolicy, is_launched: bool = False) -> None:
        """Raises PermissionError if a debugger has it."""
        self._seize(pid, how)
        self._supervised[pid] = how
        if is_launched:
            self._unstarted = pid

    def next_hold(self) -> Hold | None:
        """The oldest that memtrace has not heard of. It may have ended already."""
        if not self._unread:
            return None
        self.renew(self._unread[0].number)
        return self._unread.popleft()

    def renew(self, number: int) -> bool:
        """Returns whether it has lasted until now."""
        if hold := self._holds.get(number):
            steps = _LIMITS_FOR_A_SCAN if hold.reason == Reason.EXIT else 1
            hold.expires = time.monotonic() + steps * hold.time_limit
        return bool(hold)

    def release(self, number: int, for_good: bool = False) -> bool:
        """Returns whether it had lasted until now."""
        if hold := self._holds.get(number):
            for thread in self._members(hold) if for_good else ():
                with contextlib.suppress(ProcessLookupError):
                    self._dismiss(thread)
            if hold.pid == self._unstarted:
                self._unstarted = None
            self._end(hold)
        return bool(hold)

    def stop_supervising(self) -> int:
        """Returns how many holds were too many to report."""
        if self._unstarted:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._unstarted, signal.SIGKILL)
        self._supervised, self._unstarted = {}, None
        for hold in list(self._holds.values()):
            self._end(hold)
        overflows, self._overflows = self._overflows, 0
        return overflows

    def pause(self, pid: int, tids: Collection[int], limit: float) -> Hold:
        """Its `threads` are empty if one of them did not stop in time."""
        self._seize(pid, None)
        self._pause = hold = self._hold(Reason.PAUSE, pid, self._threads.keys() & tids, limit)
        for tid in hold.tids:
            if not self._threads[tid].tracee.stop:
                with contextlib.suppress(ProcessLookupError):
                    self._threads[tid].interrupt()
        hold.expires = min(hold.expires, hold.started + _STOP_SECONDS)
        while hold.seconds is None and not all(each.tracee.stop for each in self._members(hold)):
            self.work()
        if hold.seconds is None:
            hold.expires = hold.started + limit
            self._take_snapshots(hold)
        return hold

    def end_pause(self) -> tuple[bool, float]:
        """Returns whether it had lasted until now, and its length."""
        assert self._pause
        has_lasted = self.release(self._pause.number)
        return has_lasted, self._pause.seconds or 0

    def run_on[T](self, number: int, tid: int, job: Callable[[Tracee], T]) -> T:
        """The job must leave the thread stopped, with its registers as they were."""
        if number not in self._holds or tid not in self._threads:
            raise TooSlow
        thread = self._threads[tid]
        if not thread.tracee.stop or (thread.restart and thread.tracee.stop.is_system_call):
            raise TooSlow
        result = job(thread.tracee)
        if thread.tracee.stop.is_system_call:
            thread.tracee.collect()
        # The kernel restarts a call only on its way out of a stop like the first.
        thread.interrupt()
        return result

    def read_pages(self, pid: int, pages: list[int]) -> list[bytes]:
        space, contents = self._as_tracer(pid), dict.fromkeys(pages, b"")
        for page in pages:
            with contextlib.suppress(OSError):
                contents[page] = space.read(page, mmap.PAGESIZE)
        return list(contents.values())

    def replace(self, pid: int, address: int, old: bytes, new: bytes) -> None:
        space = self._as_tracer(pid)
        if space.read(address, len(old)) == old:
            space.write(address, new)

    def _as_tracer(self, pid: int) -> AddressSpace:
        """Opens a process's memory as its tracer.

        With proc_mem.force_override=ptrace, only a tracer gets past a page's protection.
        """
        self._seize(pid, None)
        return AddressSpace(Process(pid).live_folder())

    def leave(self) -> None:
        """A thread whose call has to be seen through stays until that ends."""
        self.stop_supervising()
        self._leaving_since = min(self._leaving_since, time.monotonic())

    @property
    def _is_leaving(self) -> bool:
        return self._leaving_since < math.inf

    def is_over(self) -> bool:
        if not self._is_leaving:
            return False
        self._handle_stops()
        if any(each.needs_supervisor for each in self._threads.values()):
            return False
        return not self._wakeups.expects_stop(self._threads)

    def work(self, *other_fds: int) -> None:
        """Waits until a thread stops, a time is up or one of the descriptors is readable."""
        restarts = [each for each in self._threads.values() if each.restart]
        is_polling = bool(self._exiting) or (self._is_leaving and not restarts)
        wake_at = min(
            [
                math.inf,
                *(each.deadline for each in restarts),
                *(min(each.expires, self._next_watch) for each in self._holds.values()),
                *[time.monotonic() + _GATHER_POLL_SECONDS] * is_polling,
            ]
        )
        if not next_with_news():
            seconds = None if wake_at == math.inf else max(0, wake_at - time.monotonic())
            select.select([self._signal_fd, *other_fds], [], [], seconds)
        with contextlib.suppress(BlockingIOError):
            os.read(self._signal_fd, 4096)
        self._handle_stops()
        self._end_expired_holds()
        for thread in restarts:
            if thread.deadline <= time.monotonic():
                with contextlib.suppress(ProcessLookupError):
                    thread.interrupt()
        for pid in list(self._exiting):
            self._gather(pid)

    def _seize(self, pid: int, how: HoldPolicy | None) -> None:
        """Seizes all threads, since a signal for one that is stopped goes to wake another.

        An ignored signal for the process is queued only while its main thread is traced. So that
        one is the last to be seized.
        """
        events = [Event.CLONE, *[Event.EXEC, Event.EXIT] * bool(how)]
        events += [Event.FORK, Event.VFORK] * bool(how and how.follows_forks)
        options, process = sum(event.option for event in events), Process(pid)
        self._leaving_since, tried = math.inf, set(self._threads)
        while untried := set(process.threads()) - tried:
            if len(untried) > 1:
                self._wakeups.watch_threads()
            for tid in sorted(untried, key=lambda each: each == pid):
                with contextlib.suppress(*_GONE):
                    self._seize_thread(process, tid, options)
            tried |= untried

    def _seize_thread(self, process: Process, tid: int, options: int) -> None:
        try:
            self._threads[tid] = Thread(Tracee.seize(tid, options), process.pid)
        except PermissionError:
            # One that a seized thread has started is ours already, and is known by its first stop.
            status = read_status(process.folder / f"task/{tid}")
            is_ours = Path(f"/proc/self/task/{status['TracerPid']}").exists()
            if not is_ours and status["State"][0] not in "ZX":
                raise

    def _handle_stops(self) -> None:
        for _ in range(_STOPS_IN_A_ROUND):
            if not (tid := next_with_news()):
                return
            thread = self._threads.get(tid)
            tracee = thread.tracee if thread else Tracee(tid)
            try:
                tracee.stop = None
                if not tracee.wait(block=False):
                    continue
            except ProcessLookupError:
                self._threads.pop(tid, None)
                self._supervised.pop(tid, None)
                continue
            # It can be killed at any moment, and is then reported again.
            with contextlib.suppress(*_GONE):
                self._on_stop(thread or self._on_new_task(tracee))

    def _on_new_task(self, tracee: Tracee) -> Thread:
        status = read_status(Path(f"/proc/{tracee.tid}"))
        thread = self._threads[tracee.tid] = Thread(tracee, pid := int(status["Tgid"]))
        if pid != tracee.tid:
            self._wakeups.watch_threads()
        elif following := [each for each in self._supervised.values() if each.follows_forks]:
            parent = int(status["PPid"])
            self._supervised[pid] = self._supervised.get(parent, following[0])
            self._announce(Reason.FORK, pid, {pid}).parent = parent
        return thread

    def _on_stop(self, thread: Thread) -> None:
        tracee, pid = thread.tracee, thread.pid
        if must_fault_untraced(tracee):
            self._dismiss(thread)
            return
        thread.on_stop(self._wakeups)
        stop = tracee.stop
        assert stop
        if stop.event == Event.EXEC:
            # A thread that execs takes over the id of the main thread. The kernel then refuses
            # every request until the stop is collected.
            tracee.collect()
            if (former := tracee.event_message()) != pid:
                self._threads.pop(former, None)
            thread.loading = LoaderProgress(Process(pid)) if pid in self._supervised else None
        if thread.loading and thread.loading.is_done(tracee):
            thread.loading = None
            self._announce(Reason.EXEC, pid, {tracee.tid})
        if stop.event == Event.EXIT and pid in self._supervised and not self._exits_alone(thread):
            self._exiting.setdefault(pid, time.monotonic())
        # A stop that is collected forgets its signal. So that is delivered, and it stops again.
        if stop.pending_signal and self._is_held(thread):
            thread.interrupt()
            thread.resume()
        elif self._is_held(thread):
            tracee.collect()
        else:
            self._let_run(thread)

    def _dismiss(self, thread: Thread) -> None:
        self._supervised.pop(thread.pid, None)
        del self._threads[thread.tracee.tid]
        thread.resume(detach=True)

    def _is_held(self, thread: Thread) -> bool:
        if thread.is_at_exit and thread.pid in self._exiting:
            return True
        return any(thread.tracee.tid in each.tids for each in self._holds.values())

    def _let_run(self, thread: Thread) -> None:
        if self._is_leaving and not thread.needs_supervisor and self._may_go_alone(thread):
            del self._threads[thread.tracee.tid]
            thread.resume(detach=True)
        else:
            thread.resume()

    def _may_go_alone(self, thread: Thread) -> bool:
        """An ignored signal for a traced thread can wake any other, so they all go together.

        But while they stay, new calls may be disturbed before the last has ended, and so forever.
        """
        if time.monotonic() < self._leaving_since + _TOGETHER_SECONDS:
            return len(self._siblings(thread.pid)) == 1
        return thread.tracee.tid == thread.pid or thread.pid not in self._threads

    def _siblings(self, pid: int) -> list[Thread]:
        return [each for each in self._threads.values() if each.pid == pid]

    def _exits_alone(self, thread: Thread) -> bool:
        """Whether only this thread ends, and its process goes on."""
        return thread.tracee.registers().call_number == SYSTEM_CALLS["exit"] and any(
            not each.is_at_exit and not each.has_passed_exit for each in self._siblings(thread.pid)
        )

    def _gather(self, pid: int) -> None:
        """When a process ends, all its threads are held first: their stacks are roots."""
        threads = [each for each in self._siblings(pid) if not each.has_passed_exit]
        others = [each for each in threads if not each.is_at_exit]
        # An exec ends the other threads too, and waits for them.
        is_late = time.monotonic() > self._exiting[pid] + _GATHER_SECONDS
        if others and not is_late and not any(map(_is_in_exec, others)):
            return
        del self._exiting[pid]
        if threads and not others:
            self._announce(Reason.EXIT, pid, {each.tracee.tid for each in threads})
        self._let_all_run(threads)

    def _announce(self, reason: Reason, pid: int, tids: set[int]) -> Hold:
        how = self._supervised.get(pid)
        hold = self._hold(reason, pid, tids, how.time_limit if how else 0)
        if reason == Reason.EXIT:
            self._take_snapshots(hold)
            with contextlib.suppress(ProcessLookupError):
                hold.wait_status = self._members(hold)[0].tracee.event_message()
        if len(self._unread) < _MAX_UNREAD_HOLDS:
            self._unread.append(hold)
            os.eventfd_write(self._news_fd, 1)
        else:
            self._overflows, hold.expires = self._overflows + 1, 0
        return hold

    def _hold(self, reason: Reason, pid: int, tids: set[int], time_limit: float) -> Hold:
        now = time.monotonic()
        hold = Hold(next(_numbers), reason, pid, tids, now, time_limit, now + time_limit)
        self._holds[hold.number] = hold
        return hold

    def _members(self, hold: Hold) -> list[Thread]:
        return [self._threads[tid] for tid in hold.tids if tid in self._threads]

    def _take_snapshots(self, hold: Hold) -> None:
        for thread in self._members(hold):
            with contextlib.suppress(ProcessLookupError):
                hold.threads.append(thread.snapshot())

    def _end_expired_holds(self) -> None:
        """Releases the holds that are past their limit, and all if memtrace is suspended."""
        now, is_suspended = time.monotonic(), False
        if self._holds and now >= self._next_watch:
            with contextlib.suppress(OSError):
                is_suspended = Stat.read(self._owner.folder).state == "T"
            self._next_watch = now + _WATCH_SECONDS
        for hold in list(self._holds.values()):
            if hold.expires <= now or (is_suspended and hold.pid != self._unstarted):
                self._end(hold)

    def _end(self, hold: Hold) -> None:
        del self._holds[hold.number]
        self._let_all_run(self._members(hold))
        hold.seconds = time.monotonic() - hold.started

    def _let_all_run(self, threads: Collection[Thread]) -> None:
        for thread in threads:
            if thread.tracee.stop and not self._is_held(thread):
                with contextlib.suppress(ProcessLookupError):
                    self._let_run(thread)


def _is_in_exec(thread: Thread) -> bool:
    with contextlib.suppress(OSError):
        wait = current_wait(thread.tracee.tid)
        return bool(wait and wait.name in ("execve", "execveat"))
    return False
