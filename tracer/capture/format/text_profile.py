"""Heap profiles in text: those of Go's `?debug=1`, of tcmalloc and of jemalloc."""

import bisect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from tracer.capture.format.codec import Malformed
from tracer.capture.model.heap import Holder, Source
from tracer.capture.model.stacks import Frame, Language, Stack
from tracer.sampling import scaled

_START = re.compile(rb"(\xef\xbb\xbf)?\s*(heap profile:|heap_v2/)", re.IGNORECASE)
_COUNTS = r"(\d{1,19}): *(\d{1,19}) *\[ *\d+: *\d+ *\]"
_ADDRESSES = r"@((?: +0x[0-9a-f]{1,16})*)"
_HEADER = re.compile(rf"(?:heap profile: *{_COUNTS} *@ *)?(\w+)(?:/ *(\d{{1,19}}))?")
_RECORD = re.compile(rf"{_COUNTS} *{_ADDRESSES}")
# jemalloc has a stack, and then its counts: for all threads, and for each.
_STACK, _THREAD = re.compile(_ADDRESSES), re.compile(rf"t(\*|\d+): *{_COUNTS}.*")
_GO_FRAME = re.compile(r"#\s+(0x[0-9a-fA-F]{1,16})(?:\s+(.+?)\+0x\w+\s+(.*):(\d{1,19}))?")
# What to divide the header's rate by. Go writes twice its own. The rest record every block.
_RATE_DIVISORS = {"heap": 2, "heap_v2": 1, "heapz_v2": 1}
_UNSAMPLED = ("heapprofile", "growth", "growthz", "fragmentation", "fragmentationz")
_MAP_HEADINGS = ("mapped_libraries:", "--- memory map: ---")
_MAPPING = re.compile(
    r"([0-9a-f]{1,16})-([0-9a-f]{1,16})"
    r"(?: +..x. +([0-9a-f]{1,16}) +\S+ +\d+ +(\S.*)|: *(\S+)(?: .*@ *([0-9a-f]{1,16}))?.*)"
)
# A program that is not position independent starts here, and its addresses are its own.
_FIXED_BASE = 0x400000


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    base: int
    module: str


@dataclass
class _Record:
    count: int
    size: int
    addresses: list[int]
    named: list[Frame]


def is_text_profile(start: bytes) -> bool:
    return bool(_START.match(start))


def text_holders(content: bytes, name: str) -> Iterator[Holder]:
    stripped = (line.strip() for line in content.decode("utf-8-sig", "replace").split("\n"))
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    header = _HEADER.fullmatch(next(lines)[1].lower())
    if not header or header[3] not in (*_RATE_DIVISORS, *_UNSAMPLED):
        raise Malformed("its first line names no kind of profile that memtrace knows")
    rate = int(header[4] or 0) // _RATE_DIVISORS[header[3]] if header[3] in _RATE_DIVISORS else 0
    records = _records(lines, name, is_jemalloc=header[1] is None)
    if not records and int(header[1] or 0):
        raise Malformed("it is cut short")
    mappings = sorted(_mappings(line for _, line in lines), key=lambda each: each.start)
    frames: dict[int, Frame] = {}
    for record in records:
        for address in set(record.addresses) - frames.keys():
            frames[address] = _frame(address, mappings, name)
        stack = Stack(tuple(record.named or map(frames.__getitem__, record.addresses)))
        size, count, _ = scaled(record.size, record.count, rate)
        yield Holder(
            0, stack, size, count, source=Source.GO if header[3] == "heap" else Source.HEAP
        )


def _records(lines: Iterator[tuple[int, str]], name: str, *, is_jemalloc: bool) -> list[_Record]:
    """Parses the samples, which end at the list of mappings."""
    records: list[_Record] = []
    named: dict[str, Frame] = {}
    for number, line in lines:
        if line.startswith("#"):
            if records and (found := _GO_FRAME.fullmatch(line)):
                place = int(found[1], 16), found[3], int(found[4] or 0) or None
                frame = Frame(found[2], name, *place, exact=True, language=Language.GO)
                records[-1].named.append(named.setdefault(line, frame))
        elif (line := line.lower()) in _MAP_HEADINGS:
            break
        elif found := _RECORD.fullmatch(line):
            records.append(_Record(int(found[1]), int(found[2]), _numbers(found[3]), []))
        elif is_jemalloc and (found := _STACK.fullmatch(line)):
            records.append(_Record(0, 0, _numbers(found[1]), []))
        elif is_jemalloc and (found := _THREAD.fullmatch(line)):
            if records and found[1] == "*":
                records[-1].count, records[-1].size = int(found[2]), int(found[3])
        else:
            raise Malformed(f"line {number} is no part of a heap profile")
    return records


def _numbers(text: str) -> list[int]:
    return [int(each, 16) for each in text.split()]


def _mappings(lines: Iterable[str]) -> Iterator[_Mapping]:
    """As in /proc/PID/maps, or in the short form `START-END: FILE`."""
    for found in filter(None, map(_MAPPING.fullmatch, lines)):
        start, end = int(found[1], 16), int(found[2], 16)
        base = start - int(found[3] or found[6] or "0", 16)
        module = PurePosixPath(found[4] or found[5]).name
        yield _Mapping(start, end, 0 if base == _FIXED_BASE else base, module)


def _frame(address: int, mappings: list[_Mapping], name: str) -> Frame:
    """Each is a return address. As pprof does, this goes back into the call."""
    at = bisect.bisect(mappings, address, key=lambda each: each.start) - 1
    if at >= 0 and address < mappings[at].end:
        name, address = mappings[at].module, address - mappings[at].base
    return Frame(None, name, max(0, address - 1), exact=True)
