"""The report of `forkcrash`, as text."""

from collections.abc import Iterator, Sequence

from tracer.analysis.blame import fork_handler_index, implicated_module, own_frame_index
from tracer.capture.model.children import Crash, CrashKind, ForksCapture, Phase, Spin
from tracer.capture.model.stacks import NOT_CODE
from tracer.render.process_text import describe_fault, fork_section, marked_stack
from tracer.render.run_facts import run_facts, subject_of
from tracer.render.sections import Facts, Item, Listing, Pair, Paragraph, Report, Section
from tracer.render.spin_text import describe_loop, spin_advice, spin_evidence
from tracer.render.stack_text import describe_frame
from tracer.render.text import join_words
from tracer.render.text_layout import news_text_of
from tracer.render.view import View
from tracer.units import counted, format_duration

_CALLS_SHOWN = 24
_USUAL_CALLS_SHOWN = 4
_PIDS_SHOWN = 8


def forks_report(capture: ForksCapture, view: View) -> Report:
    run = capture.run
    forks = sum(family.descendants for family in capture.families)
    seen = f"{counted(forks, 'descendant')} in {format_duration(run.duration)}"
    rows = Facts([("Watched", seen), *run_facts(run)])
    if not capture.crashes:
        advice = (
            "trace while the failure happens."
            if forks
            else "make the daemon fork, as by giving it a job."
        )
        return Report(f"Nothing died or hung in {subject_of(run)} or below it.", [rows], advice)
    first, *others = capture.crashes
    sections = [*_evidence(capture, first), *_crashes(capture, others), rows]
    return Report(_opening(capture, first), sections, _advice(capture, first))


def forks_news(capture: ForksCapture) -> str:
    return news_text_of(_crashes(capture, capture.crashes))


def _crashes(capture: ForksCapture, crashes: Sequence[Crash]) -> Iterator[Section]:
    for crash in crashes:
        yield Paragraph(_opening(capture, crash))
        yield from _evidence(capture, crash)


def _evidence(capture: ForksCapture, crash: Crash) -> list[Section]:
    if spin := _spin_of(capture, crash):
        return spin_evidence(spin)
    title = describe_fault(crash.fault) if crash.fault else "Waiting here"
    sections = [
        Pair(marked_stack(title, crash.stack), _last_calls(crash)),
        *fork_section(crash.ancestry),
    ]
    if crash.ancestry.generation:
        pids = ", ".join(map(str, crash.pids[:_PIDS_SHOWN])) + ", ..." * (crash.count > _PIDS_SHOWN)
        sections.append(Listing(f"{'Pids' if crash.count > 1 else 'Pid'}: {pids}"))
    return sections


def _opening(capture: ForksCapture, crash: Crash) -> str:
    ancestry, they = crash.ancestry, "They" if crash.count > 1 else "It"
    first = f"{_who(capture, crash)} {_what(capture, crash)}"
    if crash.fault and ancestry.seconds_after_fork is not None:
        first += f", {format_duration(ancestry.seconds_after_fork)} after fork"
    sentences = [f"{first}{_where(crash)}."]
    if ancestry.generation and not ancestry.has_execed:
        sentences.append(f"{they} never reached exec.")
    if ancestry.generation == 1 and ancestry.fork_stack:
        sentences.append(_survivors(capture, crash))
    if crash.raised_again_as:
        sentences.append(
            f"A handler caught it, and the process then died by {crash.raised_again_as}. "
            "The original fault is shown."
        )
    if crash.message:
        sentences.append(f'glibc said: "{crash.message}".')
    if crash.connections:
        peers = join_words(crash.connections[:3])
        sentences.append(f"Just before, {they.lower()} used the connection to {peers}.")
    return " ".join(filter(None, [*sentences, _implication(crash)]))


def _spin_of(capture: ForksCapture, crash: Crash) -> Spin | None:
    spins = capture.spins if crash.kind == CrashKind.SPIN else ()
    return next((spin for spin in spins if spin.pid in crash.pids), None)


def _who(capture: ForksCapture, crash: Crash) -> str:
    if not crash.ancestry.generation:
        times = f", in {crash.count:,} of its runs," if crash.count > 1 else ""
        return f"{crash.name} ({crash.pids[0]}) itself{times}"
    families = [family for family in capture.families if family.root in crash.roots]
    root = next((each for each in capture.run.processes if each.pid in crash.roots), None)
    parent = str(root) if root else f"process {crash.roots[0]}"
    if len(crash.roots) > 1:
        parent += f" and {counted(len(crash.roots) - 1, 'other target')}"
    if crash.ancestry.generation == 1:
        total = counted(sum(family.children for family in families), "child", "children")
    else:
        total = counted(sum(family.descendants for family in families), "descendant")
    return f"{crash.count:,} of {total} of {parent}"


def _what(capture: ForksCapture, crash: Crash) -> str:
    if crash.fault:
        sender = crash.fault.sender
        return f"died by {crash.fault.signal}" + (
            f", sent by {sender.name} ({sender.pid})" if sender else ""
        )
    if spin := _spin_of(capture, crash):
        return f"{'spin' if crash.count > 1 else 'spins'} in {describe_loop(spin)}"
    return (
        f"{'hang' if crash.count > 1 else 'hangs'} on a lock inherited from the parent, for over "
        "5 s"
    )


def _where(crash: Crash) -> str:
    handler = fork_handler_index(crash.stack)
    if handler is not None:
        module = crash.stack.frames[handler].module
        if module == NOT_CODE:
            return ", calling a fork handler whose code is no longer mapped"
        return f", inside a fork handler of {module}"
    if not crash.ancestry.generation:
        return ""
    return f", after exec of {crash.name}" if crash.ancestry.has_execed else ", before exec"


def _survivors(capture: ForksCapture, crash: Crash) -> str:
    """Says nothing if an earlier child failed in another way."""
    others = (
        each.ancestry for each in capture.crashes if each.ancestry.root == crash.ancestry.root
    )
    if any(each.generation == 1 and each.ordinal < crash.ancestry.ordinal for each in others):
        return ""
    earlier = crash.ancestry.ordinal - 1
    if earlier < 1:
        return "Even the first fork failed."
    return "The first fork survived." if earlier == 1 else f"The first {earlier:,} forks survived."


def _implication(crash: Crash) -> str:
    module, frames = implicated_module(crash.stack), crash.stack.frames
    if not module or (crash.fault and crash.fault.sender):
        return ""
    if fork_handler_index(crash.stack) is None:
        return f"{module} is implicated: it has the innermost frame outside the C library."
    own = own_frame_index(crash.stack)
    called = (
        f", and had called into {frames[own].module}"
        if own is not None and frames[own].module != module
        else ""
    )
    return f"{module} is implicated: its handler was running{called}."


def _last_calls(crash: Crash) -> Listing:
    if not crash.calls:
        return Listing("It made no system calls while it was traced.")
    parting = crash.first_unusual_call
    start = max(0, len(crash.calls) - _CALLS_SHOWN)
    title = "Last calls"
    if parting is not None:
        start = max(0, parting - _USUAL_CALLS_SHOWN)
    elif crash.healthy_children:
        title += " (healthy children make these too)"
    items = [Item(f"... {counted(start, 'earlier call')}, which --json shows")] if start else []
    for index, call in enumerate(crash.calls[start:], start):
        if index == parting:
            items.append(Item("---- here it parts from what healthy children do ----"))
        items.append(Item(call))
    return Listing(title, items)


def _advice(capture: ForksCapture, crash: Crash) -> str:
    module, own = implicated_module(crash.stack), own_frame_index(crash.stack)
    if spin := _spin_of(capture, crash):
        return spin_advice(spin)
    if crash.fault and crash.fault.sender:
        return (
            f"find out why {crash.fault.sender.name} sends the signal. The code above is not at "
            "fault."
        )
    if crash.phase == Phase.ATFORK and not module:
        return (
            "find the library that registered a fork handler and was then unloaded, and keep it "
            "loaded."
        )
    if crash.phase == Phase.ATFORK and module and module.startswith("libnss_"):
        return (
            f"send this report to the maintainers of {module}. Until it is fixed, take the module "
            "out of /etc/nsswitch.conf, or put nscd or sssd in front of it."
        )
    place = "the stack above" if own is None else describe_frame(crash.stack.frames[own])
    if crash.kind == CrashKind.HANG:
        return (
            f"the lock was held when the parent forked. Do not call {place} between fork and exec."
        )
    if crash.phase == Phase.ATFORK:
        return f"send this report to the maintainers of {module}."
    return f"look at {place}."
