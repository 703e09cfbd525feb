"""A finding of `leaks` or `rss` in words: what grows, how fast, why, and what to do."""

from collections.abc import Iterator

from tracer.analysis.accounting import GO_HEAP, LEAST_GROWTH
from tracer.analysis.callers import function_key, is_wrapper
from tracer.analysis.diagnosis import has_more_blocks
from tracer.analysis.finding import Cause, Finding
from tracer.capture.model.account import BlocksOfSize, PartKind, RuntimeKind
from tracer.capture.model.block_types import BlockType, TypeKind
from tracer.capture.model.heap import Source
from tracer.capture.model.run import Run
from tracer.render.census_words import PARTS, blocks_of, trimming, type_name
from tracer.render.heap_facts import UNITS, blocks
from tracer.render.stack_text import describe_frame
from tracer.render.words import describe_root
from tracer.units import counted, format_duration, format_size

# For each runtime: its heap, and its own tool.
_RUNTIMES = {
    RuntimeKind.JVM: (
        "the JVM's heap",
        "run `jcmd {pid} GC.class_histogram` twice, and see which classes grow. It collects the "
        "garbage first.",
    ),
    RuntimeKind.V8: (
        "V8's JavaScript heap",
        "compare two heap snapshots in Chrome's DevTools. `kill -USR1 {pid}` opens Node's "
        "inspector for that.",
    ),
    RuntimeKind.DOTNET: (
        "the .NET heap",
        "run `dotnet-gcdump report -p {pid}` twice, and see which types grow.",
    ),
    RuntimeKind.PYTHON: (
        "Python's object heap",
        "start it with PYTHONTRACEMALLOC=10, and compare two of tracemalloc's snapshots.",
    ),
    RuntimeKind.RUBY: (
        "Ruby's object heap",
        "call ObjectSpace.dump_all in it twice, and see which classes grow.",
    ),
}
_PIDS_NAMED = 3
_MOST = 0.9
# Up to this many blocks that keep growing are a buffer, and not a collection.
_BUFFER_BLOCKS = 1


def finding_sentences(finding: Finding, run: Run, *, is_lower_bound: bool = False) -> str:
    who, span = _who(finding, run), format_duration(run.duration)
    if finding.cause == Cause.LOST:
        return " ".join(_loss(finding, who, span, "at least " * is_lower_bound))
    if finding.cause == Cause.FRAGMENTATION:
        return " ".join(_free_memory(finding, who))
    rate = finding.bytes_per_hour
    verb = "grow" if finding.other_pids else "grows"
    lead = f"{who} {verb} by {format_size(rate)} an hour" if rate else f"{who} grew"
    if finding.cause == Cause.GROWING and finding.holders:
        return " ".join(_kept(finding, lead, span))
    size = format_size(finding.bytes)
    lead = f"{lead}, and gained {size} in {span}" if rate else f"{lead} by {size} in {span}"
    return f"{lead}: {_place(finding)}."


def finding_clause(finding: Finding, run: Run) -> str:
    """Returns one short sentence, for a finding that is not the first."""
    size, where = format_size(finding.bytes), f" in {_who(finding, run)}" * (len(run.processes) > 1)
    if finding.cause == Cause.FRAGMENTATION:
        return f"{size} is free{where}, which glibc has not returned."
    if finding.cause == Cause.LOST:
        when = "was lost before the trace" if finding.is_old else "is lost"
        return f"{size} {when}{where}{_whence(finding)}."
    if finding.holders:
        return f"Another {size} grows{where}{_whence(finding)}."
    return f"Another {size} of growth{where}: {_place(finding)}."


def finding_advice(finding: Finding, run: Run, *, is_traced: bool) -> str:
    """`is_traced` is for a finding of `leaks`."""
    running = (each for each in (finding.pid, *finding.other_pids) if not run.process(each).ending)
    pid, account = next(running, finding.pid), finding.account
    caller = finding.caller and describe_frame(finding.caller)
    leaks = f"sudo memtrace leaks{' --fast' * is_traced} -p {pid}"
    if finding.cause == Cause.FRAGMENTATION and account and account.walk:
        return trimming(account.walk, account.last.bytes_of(PartKind.FREE))
    if finding.cause == Cause.RUNTIME and account and account.managed:
        return _RUNTIMES[account.managed.kind][1].format(pid=pid)
    if finding.holders and (not caller or _is_first_touch(finding)):
        look = f"look at {caller}. " * bool(caller)
        if finding.is_old:
            return "trace for longer, while it does what loses them. `memtrace heap` lists them."
        return f"{look}`{leaks}` shows which code allocates it."
    if finding.cause == Cause.LOST:
        return f"free what {caller} allocates: no pointer to it is left."
    if finding.holders:
        return f"find out why what {caller} allocates is never released."
    if finding.part in GO_HEAP and is_traced:
        return "trace for longer: Go brings its profile up to date only as it collects garbage."
    is_allocated = finding.part in (PartKind.USED, PartKind.ANONYMOUS, PartKind.SWAP, *GO_HEAP)
    if is_allocated and not is_traced:
        return leaks
    if account and has_more_blocks(account, finding.part):
        return f"sudo memtrace heap -p {pid}, which shows what those blocks are."
    return f"sudo memtrace rss --stacks -p {pid}, which shows the code that touches new memory."


def _who(finding: Finding, run: Run) -> str:
    process = run.process(finding.pid)
    if not finding.other_pids:
        return str(process)
    pids = sorted((finding.pid, *finding.other_pids))
    listed = ", ".join(map(str, pids[:_PIDS_NAMED])) + ", ..." * (len(pids) > _PIDS_NAMED)
    is_one_name = all(run.process(each).name == process.name for each in pids)
    return f"{len(pids)}{f' {process.name}' * is_one_name} processes ({listed})"


def _loss(finding: Finding, who: str, span: str, least: str) -> Iterator[str]:
    total = sum(each.lost_count or 0 for each in finding.holders)
    amount = f"{least}{blocks(finding.bytes, total)}"
    if finding.is_old:
        yield f"{who}{' each' * bool(finding.other_pids)} lost {amount} before the trace."
    else:
        yield f"{who} lost {amount} in {span}{_whence(finding)}."
    if finding.bytes_per_hour:
        yield f"That grows by {format_size(finding.bytes_per_hour)} an hour."
    count, kind, first = finding.count or 0, finding.type, finding.holders[0]
    if first.source == Source.CENSUS and first.indirect_bytes:
        yield f"Each is, or hangs from, a lost {type_name(kind) if kind else 'block'}."
    elif count < total:
        what = blocks_of(kind, count) if kind else counted(count, "block")
        yield f"That is {what}, with what {'it points' if count == 1 else 'they point'} to."
    elif kind and kind.kind != TypeKind.TEXT:
        yield f"That is {blocks_of(kind, count)}."
    if finding.is_cycle:
        yield "They point to each other in a cycle."
    if finding.is_old and finding.caller:
        yield f"{describe_frame(finding.caller)} makes blocks of that type and size."
    if finding.earlier_bytes:
        yield f"{format_size(finding.earlier_bytes)} more of these were lost earlier."


def _kept(finding: Finding, lead: str, span: str) -> Iterator[str]:
    first, size, count = finding.holders[0], format_size(finding.bytes), finding.count or 0
    keeper = f", kept by {describe_root(finding.held_by)}" if finding.held_by else ""
    if first.source == Source.FAULTS:
        yield f"{lead}: {size} in {span}, first touched by {_caller(finding)}."
    elif first.source == Source.HEAP and count <= _BUFFER_BLOCKS * (1 + len(finding.other_pids)):
        yield f"{lead}: one buffer has reached {size}{_whence(finding)}{keeper}."
    else:
        amount = blocks(finding.bytes, count, UNITS.get(first.source, "block"))
        yield f"{lead}: {amount} in {span}{_whence(finding)}{keeper}."
    if finding.type and finding.type.is_object:
        yield f"They are of the type {type_name(finding.type)}."
    account = finding.account
    if account and not finding.other_pids and first.source != Source.GO:
        resident = max(0, account.private_change)
        if 2 * resident < finding.bytes:
            yield (
                f"Its private memory rose by only {format_size(resident)}: the rest is not yet "
                "touched, or fills free space."
            )
    if finding.earlier_bytes >= LEAST_GROWTH:
        yield f"{format_size(finding.earlier_bytes)} more of these were kept earlier."


def _free_memory(finding: Finding, who: str) -> Iterator[str]:
    verb, rate = "hold" if finding.other_pids else "holds", finding.bytes_per_hour
    yield f"{who} {verb} {format_size(finding.bytes)} that is free, which glibc has not returned."
    if rate:
        yield f"That grows by {format_size(rate)} an hour."
    elif finding.is_old:
        yield "It was so before the trace."
    pinning = finding.account and finding.account.pinning
    if finding.holders:
        count = sum(each.count for each in finding.holders)
        yield f"It is pinned by {counted(count, 'block')} in use{_whence(finding)}."
    elif pinning:
        yield f"It lies below blocks in use, above all {_of_size(pinning)}."


def _place(finding: Finding) -> str:
    account, part = finding.account, finding.part
    if finding.cause == Cause.RUNTIME and account and account.managed:
        return f"that is {_RUNTIMES[account.managed.kind][0]}, which memtrace cannot look into"
    if finding.cause == Cause.SHARED:
        return f"it keeps mapping more shared memory{_whence(finding)}"
    if part in GO_HEAP:
        return "that is Go's heap"
    if part == PartKind.USED and account:
        if not (has_more_blocks(account, part) and (most := account.increased)):
            return "it fills more and more of some blocks that it allocated earlier"
        # Far more than has grown are those of a program's start, or of a burst.
        is_cause = most.size * most.count <= 2 * finding.bytes
        return "that is heap blocks in use" + f", above all {_of_size(most)}" * is_cause
    where = "anonymous memory" if part == PartKind.ANONYMOUS else PARTS[part or PartKind.ANONYMOUS]
    return f"that is {where}, which no stack accounts for"


def _of_size(some: BlocksOfSize) -> str:
    return blocks_of(BlockType(size=some.size), some.count)


def _whence(finding: Finding) -> str:
    if not finding.caller or finding.is_old:
        return ""
    if _is_first_touch(finding):
        return f", first touched by {_caller(finding)}"
    key = function_key(finding.caller)
    weights = [
        (each.lost_bytes or 0) - (each.indirect_bytes or 0)
        if finding.cause == Cause.LOST
        else each.added_bytes
        for each in finding.holders
    ]
    own = sum(
        weight
        for each, weight in zip(finding.holders, weights, strict=True)
        if key in map(function_key, each.stack.frames)
    )
    return f", {'from' if own >= _MOST * sum(weights) else 'the most from'} {_caller(finding)}"


def _caller(finding: Finding) -> str:
    """A library's function, or a likely wrapper, comes with the code that led to it."""
    if not (finding.caller and finding.stack):
        return "a stack that was dropped"
    frames = finding.stack.frames
    is_general = ".so" in finding.caller.module or finding.caller.returns_memory
    above = frames[frames.index(finding.caller) + 1 :] if is_general else ()
    own = next((each for each in above if ".so" not in each.module and not is_wrapper(each)), None)
    is_named = own and own.function not in (None, "_start")
    return describe_frame(finding.caller) + (
        f", under {describe_frame(own)}" if own and is_named else ""
    )


def _is_first_touch(finding: Finding) -> bool:
    return finding.holders[0].is_first_touch or finding.holders[0].source == Source.FAULTS
