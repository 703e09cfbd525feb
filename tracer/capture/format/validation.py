"""What a report takes for granted of a capture, beyond the type of each value."""

from collections.abc import Iterator

from tracer.capture.format.codec import Malformed
from tracer.capture.model.census import CensusCapture
from tracer.capture.model.children import Fault, ForksCapture, Spin, SpinKind, SpinsCapture
from tracer.capture.model.heap import HeapCapture
from tracer.capture.model.rss import RssCapture
from tracer.capture.model.run import Capture
from tracer.capture.model.syscalls import CallsCapture

# In seconds. pprof counts them in nanoseconds, and adds its weights up, in 63 bits.
_LATEST, _LARGEST_TOTAL = 9 * 10**9, 2**62


def validate(capture: Capture) -> None:
    for is_true, problem in _rules(capture):
        if not is_true:
            raise Malformed(problem)


def _rules(capture: Capture) -> Iterator[tuple[object, str]]:
    run = capture.run
    yield 0 <= run.started <= _LATEST and 0 <= run.duration <= _LATEST, "its time is out of range"
    if isinstance(capture, HeapCapture | RssCapture):
        amounts = (min(h.bytes, h.count, h.weight, h.lost_bytes or 0) for h in capture.holders)
        yield min(amounts, default=0) >= 0, "a stack holds less than nothing"
        sizes = (max(h.bytes, h.count, h.weight, h.lost_bytes or 0) for h in capture.holders)
        yield sum(sizes) < _LARGEST_TOTAL, "its stacks hold more than any machine has"
    if isinstance(capture, CensusCapture):
        pids = {each.pid for each in capture.censuses}
        yield pids and all(each.pid in pids for each in capture.groups), "a group has no process"
        figures = [n for each in capture.groups for n in (each.bytes, each.count, each.resident)]
        figures += (part.bytes for each in capture.censuses for part in each.account.parts)
        yield (
            min(figures, default=0) >= 0 and sum(figures) < _LARGEST_TOTAL,
            "a size is out of range",
        )
    if isinstance(capture, RssCapture):
        for each in capture.footprints:
            yield 0 < len(each.times) == len(each.rss), "a series of sizes is incomplete"
    if isinstance(capture, CallsCapture):
        yield all(0 <= c.time <= _LATEST for c in capture.calls), "a call's time is out of range"
        yield all(c.descriptors for c in capture.double_closes), "a close has no descriptor"
    if isinstance(capture, ForksCapture):
        yield (
            sum(each.count for each in capture.crashes) < _LARGEST_TOTAL,
            "it counts too many crashes",
        )
        for crash in capture.crashes:
            yield crash.pids and crash.roots and crash.count > 0, "a crash struck nobody"
            yield _fault_rule(crash.fault)
    if isinstance(capture, ForksCapture | SpinsCapture):
        for spin in capture.spins:
            yield from _spin_rules(spin)


def _spin_rules(spin: Spin) -> Iterator[tuple[object, str]]:
    yield spin.kind != SpinKind.FAULT or spin.fault, "a fault loop has no fault"
    yield _fault_rule(spin.fault)


def _fault_rule(fault: Fault | None) -> tuple[object, str]:
    return not fault or not fault.access or None not in (
        fault.address,
        fault.place,
    ), "a fault has no address"
