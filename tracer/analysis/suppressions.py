"""Suppression files, in valgrind's format and in LeakSanitizer's."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from tracer.analysis.census import totals
from tracer.arch.cpu import VALGRIND_PLATFORM
from tracer.capture.model.block_types import BlockType
from tracer.capture.model.census import CensusCapture, Fate, Group
from tracer.capture.model.heap import HeapCapture, Holder, Suppressed
from tracer.capture.model.stacks import Frame
from tracer.errors import MemtraceError
from tracer.units import format_size

MAX_FILE_BYTES = 2**24
_LOST_KINDS, _KEPT_KINDS = {"definite", "indirect"}, {"possible", "reachable"}
_VALGRINDS_ALLOCATOR = f"/usr/libexec/valgrind/vgpreload_memcheck-{VALGRIND_PLATFORM}.so"
_ANY_FRAMES = ("...", "")
# What valgrind has above GLib's slice allocator, which it must be run without.
_UNDER_SLICES = {"g_slice_alloc": ("malloc", "g_malloc", "g_slice_alloc")}


@dataclass(frozen=True)
class ValgrindRule:
    """One suppression in valgrind's format: patterns for a stack's frames, innermost first."""

    name: str
    # From the innermost frame outward: "fun", "obj", "src" or "...", and a pattern.
    frames: tuple[tuple[str, str], ...]
    kinds: frozenset[str]

    def matches(self, holder: Holder) -> bool:
        # With no scan, either kind may apply.
        kinds = _LOST_KINDS if holder.lost_count else _KEPT_KINDS
        if not (self.kinds if holder.lost_count is None else self.kinds & kinds):
            return False
        called = holder.allocated_by or "malloc"
        inner = tuple(
            Frame(name, "", 0, symbol=name) for name in _UNDER_SLICES.get(called, (called,))
        )
        frames = holder.stack.frames
        # valgrind replaces operator new, so its stacks start there and not at malloc.
        starts_at_new = bool(frames) and (frames[0].symbol or "").startswith(("_Znw", "_Zna"))
        return self._matches_from(inner + frames) or (starts_at_new and self._matches_from(frames))

    def _matches_from(self, frames: Sequence[Frame]) -> bool:
        positions = {0}
        for kind, pattern in self.frames:
            if (kind, pattern) == _ANY_FRAMES:
                positions = set(range(min(positions), len(frames) + 1))
            else:
                positions = {
                    at + 1
                    for at in positions
                    if at < len(frames) and _is_frame(kind, pattern, frames[at])
                }
            if not positions:
                return False
        return True


@dataclass(frozen=True)
class SanitizerRule:
    """One `leak:` line of LeakSanitizer: a pattern that any frame may match."""

    name: str
    pattern: str

    def matches(self, holder: Holder) -> bool:
        frames = holder.stack.frames
        texts = (text for f in frames for text in (f.function, f.file, f.path))
        return any(_glob(text, self.pattern, "*") for text in (holder.allocated_by, *texts) if text)


@dataclass(frozen=True)
class TypeRule:
    """One `type:` line: a pattern for the whole name of a type."""

    name: str
    pattern: str

    def matches(self, holder: Holder) -> bool:
        is_lost = holder.lost_count or holder.unproven_count
        return bool(is_lost and holder.type and _names_type(self.pattern, holder.type))


Rule = ValgrindRule | SanitizerRule | TypeRule


def read_rules(path: Path) -> list[Rule]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MemtraceError(
            f"Cannot read {path}: {error.strerror}.", "Check the path given to --suppress."
        ) from None
    if len(text) > MAX_FILE_BYTES:
        raise MemtraceError(
            f"{path} is over 16 MiB.", "That is no suppression file: check the path."
        )
    return parse_rules(text, str(path))


def parse_rules(text: str, source: str) -> list[Rule]:
    stripped = (line.strip() for line in text.split("\n"))
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line and line[0] != "#")
    rules: list[Rule] = []
    for number, line in lines:
        kind, _, pattern = (part.strip() for part in line.partition(":"))
        if line == "{":
            rules += _valgrind_rule(lines, source, number)
        elif kind.lower() == "leak" and pattern:
            glob = pattern[1:] if pattern.startswith("^") else f"*{pattern}"
            rules.append(SanitizerRule(line, glob[:-1] if glob.endswith("$") else f"{glob}*"))
        elif kind.lower() == "type" and pattern:
            rules.append(TypeRule(line, pattern))
        else:
            raise _bad_line(source, number, line, "`{`, or `leak:` or `type:` and a pattern")
    return rules


def suppress(capture: HeapCapture, rules: Sequence[Rule]) -> HeapCapture:
    if not rules:
        return capture
    matched: dict[str, list[Holder]] = defaultdict(list)

    def rest_of(holders: Sequence[Holder]) -> tuple[Holder, ...]:
        found = [next((each for each in rules if each.matches(one)), None) for one in holders]
        # A type takes all that hangs from it along, as it does in a census.
        by_type = {
            (holder.pid, holder.lost_with): rule
            for holder, rule in zip(holders, found, strict=True)
            if isinstance(rule, TypeRule) and holder.indirect_bytes != holder.lost_bytes
        }
        kept: list[Holder] = []
        for holder, own in zip(holders, found, strict=True):
            rule = own or (holder.lost_with and by_type.get((holder.pid, holder.lost_with)))
            (matched[rule.name] if rule else kept).append(holder)
        return tuple(kept)

    holders, untraced = rest_of(capture.holders), rest_of(capture.untraced)
    suppressed = (
        Suppressed(name, sum(each.bytes for each in holders), sum(each.count for each in holders))
        for name, holders in matched.items()
    )
    return replace(
        capture, holders=holders, untraced=untraced, suppressed=(*capture.suppressed, *suppressed)
    )


def suppress_types(capture: CensusCapture, rules: Sequence[Rule]) -> CensusCapture:
    """Leaves out the lost blocks of the types that a rule names, with all that they point to."""
    patterns = [each for each in rules if not isinstance(each, ValgrindRule)]

    def rule_for(group: Group) -> str | None:
        types = (group.type, *group.path)
        is_lost = group.fate in (Fate.LOST, Fate.UNPROVEN)
        matching = (
            r.name for r in patterns if is_lost and any(_names_type(r.pattern, t) for t in types)
        )
        return next(matching, None)

    found = totals(capture.groups, rule_for) if patterns else []
    suppressed = [Suppressed(each.key, each.bytes, each.count) for each in found if each.key]
    if not suppressed:
        return capture
    kept = tuple(group for each in found if not each.key for group in each.groups)
    return replace(capture, groups=kept, suppressed=(*capture.suppressed, *suppressed))


def _names_type(pattern: str, kind: BlockType) -> bool:
    """A size may also be written as the report shows it."""
    sizes = (f"{kind.size:,} B", format_size(kind.size)) if kind.size else ()
    return any(_glob(name, pattern, "*") for name in (str(kind), *sizes))


def _valgrind_rule(lines: Iterator[tuple[int, str]], source: str, opened: int) -> list[Rule]:
    """Returns nothing for a rule about another kind of error."""
    body = []
    for number, line in lines:
        if line == "}":
            break
        if line == "{":
            raise _bad_line(source, number, line, f"the `}}` of the rule from line {opened}")
        body.append((number, line))
    else:
        raise _bad_line(source, opened, "{", "a `}` to close this rule")
    if len(body) < 3 or ":" not in body[1][1]:
        number, line = body[1] if len(body) > 2 else (opened, "{")
        raise _bad_line(source, number, line, "a name, a kind such as `Memcheck:Leak`, and frames")
    tools, _, error = body[1][1].lower().partition(":")
    if "memcheck" not in tools or error.strip() != "leak":
        return []

    frames, kinds = [], _LOST_KINDS | _KEPT_KINDS
    for number, line in body[2:]:
        kind, _, value = (part.strip() for part in line.partition(":"))
        listed = set(re.findall(r"\w+", value.lower()))
        if kind.lower() == "match-leak-kinds" and listed <= _LOST_KINDS | _KEPT_KINDS | {
            "all",
            "none",
        }:
            kinds = _LOST_KINDS | _KEPT_KINDS if "all" in listed else listed - {"none"}
        elif line == "..." or (kind.lower() in ("fun", "obj", "src") and value):
            frames.append((kind.lower(), value))
        else:
            raise _bad_line(
                source, number, line, "`fun:`, `obj:`, `src:`, `...` or `match-leak-kinds:`"
            )
    return [ValgrindRule(body[0][1], tuple(frames), frozenset(kinds))]


def _is_frame(kind: str, pattern: str, frame: Frame) -> bool:
    if kind == "obj":
        # The allocator's own frame stands for valgrind's preloaded library.
        return _glob(frame.path if frame.module else _VALGRINDS_ALLOCATOR, pattern)
    if kind == "src":
        file, _, line = pattern.partition(":")
        return _glob(PurePosixPath(frame.file or "").name, file) and line in ("", str(frame.line))
    # A function has several names, such as strdup and __strdup, and tools pick different ones.
    names = (frame.symbol or "???", frame.function or "???")
    return any(
        _glob(name, pattern) or name == pattern.removeprefix("__GI_").lstrip("_") for name in names
    )


@functools.lru_cache(maxsize=2**18)
def _glob(text: str, pattern: str, wildcards: str = "*?") -> bool:
    return fnmatchcase(
        text, re.sub(r"[\[?]", lambda m: m[0] if m[0] in wildcards else f"[{m[0]}]", pattern)
    )


def _bad_line(source: str, number: int, line: str, expected: str) -> MemtraceError:
    return MemtraceError(
        f"{source}, line {number}: cannot read {line[:60]!r}.",
        f"Expected {expected}. The file may be in valgrind's format or in LeakSanitizer's.",
    )
