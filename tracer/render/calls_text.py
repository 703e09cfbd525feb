"""The stream and the summary of `syscalls`, as text."""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence

from tracer.analysis.blame import own_frame_index
from tracer.capture.model.run import Run
from tracer.capture.model.stacks import Stack
from tracer.capture.model.syscalls import Call, CallsCapture, CallTotal, DoubleClose
from tracer.render.run_facts import run_facts, subject_of
from tracer.render.sections import (
    Facts,
    Item,
    Listing,
    Paragraph,
    Report,
    Section,
    Table,
    TitledStack,
)
from tracer.render.stack_text import describe_frame, stack_lines
from tracer.render.text import document, join_words, printable
from tracer.render.view import View
from tracer.units import counted, format_duration

_MAX_WAITING_SHOWN = 20


def stream_text(capture: CallsCapture) -> str:
    """Returns one line for each call, however long, so that grep finds it whole."""
    started, lines = capture.run.started, []
    stacks: dict[int, str] = {}
    for call in capture.calls:
        second, fraction = divmod(started + call.time, 1)
        text = printable(call.text)
        lines.append(f"{_clock(second)}.{int(fraction * 1e6):06} {call.tid:<7} {text}\n")
        if call.stack:
            if id(call.stack) not in stacks:
                stacks[id(call.stack)] = document([stack_lines(call.stack, "    ")])
            lines.append(stacks[id(call.stack)])
    return "".join(lines)


def calls_report(capture: CallsCapture, view: View) -> Report:
    rows = run_facts(capture.run)
    if view.calls and capture.calls_not_kept:
        rows.append(("Not kept", f"the last {counted(capture.calls_not_kept, 'call')}"))
    sections: list[Section] = [Facts(rows)]
    if view.summary and capture.totals:
        sections.append(_summary(capture.totals))
    for close in capture.double_closes:
        sections += _double_close(capture.run, close)
    if capture.waiting:
        sections.append(_waiting(capture.waiting))
    stream = stream_text(capture) if view.calls else ""
    return Report(_headline(capture), sections, _advice(capture, view), stream=stream)


@functools.lru_cache(maxsize=4)
def _clock(second: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


def _headline(capture: CallsCapture) -> str:
    made = sum(total.count for total in capture.totals)
    failed = sum(total.count for total in capture.totals if total.error)
    span = format_duration(capture.run.duration)
    text = f"Saw {counted(made, 'system call')} by {subject_of(capture.run)} in {span}"
    text += f", of which {failed:,} failed." if made else "."
    if twice := sum(each.count for each in capture.double_closes):
        text += f" A descriptor was closed twice, {counted(twice, 'time')}."
    return text


def _summary(totals: Sequence[CallTotal]) -> Table:
    by_name = defaultdict(list)
    for total in totals:
        by_name[total.name].append(total)
    rows = []
    for name, parts in sorted(by_name.items(), key=lambda each: -sum(t.count for t in each[1])):
        count, seconds = sum(each.count for each in parts), sum(each.seconds for each in parts)
        failures = sorted((each for each in parts if each.error), key=lambda each: -each.count)
        errors = [f"{each.count:,} {each.error}" for each in failures] or [""]
        times = (format_duration(seconds), format_duration(seconds / (count or 1)))
        rows.append((name, f"{count:,}", *times, errors[0]))
        rows += [("", "", "", "", error) for error in errors[1:]]
    return Table([("call", "count", "time", "each", "errors"), *rows], "<>>><")


def _double_close(run: Run, close: DoubleClose) -> list[Section]:
    numbers = [str(each) for each in close.descriptors]
    which = (
        f"Descriptor {numbers[0]} was"
        if len(numbers) == 1
        else f"Descriptors {join_words(numbers)} were"
    )
    return [
        Paragraph(
            f"{which} closed twice in {run.process(close.pid)}, {counted(close.count, 'time')}. "
            "The second close failed with EBADF. Had the number been reused in between, it would "
            "have closed another file."
        ),
        TitledStack("First closed by", close.first),
        TitledStack("Closed again by", close.second),
    ]


def _waiting(calls: Sequence[Call]) -> Listing:
    items = [Item(f"{call.tid:<7} {call.text}", call.stack) for call in calls[:_MAX_WAITING_SHOWN]]
    if len(calls) > len(items):
        items.append(Item(f"... and {counted(len(calls) - len(items), 'more thread')}"))
    return Listing("Still waiting at the end", items)


def _caller(stack: Stack) -> str:
    index = own_frame_index(stack)
    return "the second stack" if index is None else describe_frame(stack.frames[index])


def _advice(capture: CallsCapture, view: View) -> str:
    if capture.double_closes:
        return f"remove one of the two closes. Start at {_caller(capture.double_closes[0].second)}."
    if capture.run.dropped:
        return "narrow the trace with -e or --failed, or use -c, which never falls behind."
    if any(total.error for total in capture.totals):
        return "`--failed -k` shows the code that makes the failing calls."
    return (
        "`-k` shows the code that makes each call." if view.summary else "`-c` adds the calls up."
    )
