"""The report of `spin`, as text."""

from collections.abc import Iterator

from tracer.analysis.blame import own_frame_index
from tracer.capture.model.children import Disposition, Spin, SpinKind, SpinsCapture
from tracer.capture.model.run import Run
from tracer.render.process_text import describe_fault, fork_section, marked_stack
from tracer.render.run_facts import run_facts, subject_of
from tracer.render.sections import Facts, Item, Listing, Pair, Paragraph, Report, Section, next_step
from tracer.render.stack_text import describe_frame
from tracer.render.text import join_words
from tracer.render.text_layout import news_text_of
from tracer.render.view import View
from tracer.render.words import describe_wait
from tracer.units import counted, format_duration

_SIGTERM = {
    Disposition.DEFAULT: "would end it",
    Disposition.BLOCKED: "is blocked, so it would wait for ever. Only SIGKILL works",
    Disposition.IGNORED: "is ignored. Only SIGKILL works",
    Disposition.CAUGHT: "is caught. If its handler only sets a flag that this loop never reads, "
    "only SIGKILL works",
}
_MAX_BUSY_SHOWN = 8


def spins_report(capture: SpinsCapture, view: View) -> Report:
    run, rows = capture.run, run_facts(capture.run)
    if capture.busy:
        names = join_words([str(each) for each in capture.busy[:_MAX_BUSY_SHOWN]])
        rows.insert(0, ("Busy", f"{names}: much CPU, but getting work done"))
    if capture.spins:
        # The first headline and the last advice are the report's own.
        _, *sections, _ = _spins(capture)
        opening, advice = _headline(run, capture.spins[0]), spin_advice(capture.spins[-1])
        return Report(opening, [*sections, Facts(rows)], advice)
    if run.processes:
        verdict = (
            f"No thread of {subject_of(run)} was spinning, in {format_duration(run.duration)}."
        )
    else:
        verdict = "No process is burning CPU right now."
    advice = "if it comes and goes, leave `memtrace spin -p PID` running until it does."
    return Report(verdict, [Facts(rows)], advice)


def spins_news(capture: SpinsCapture) -> str:
    return news_text_of(_spins(capture))


def _spins(capture: SpinsCapture) -> Iterator[Section]:
    for spin in capture.spins:
        yield Paragraph(_headline(capture.run, spin))
        yield from spin_evidence(spin)
        yield next_step(spin_advice(spin))


def spin_evidence(spin: Spin) -> list[Section]:
    loop = None
    if spin.fault:
        loop = Listing(f"Each time: {describe_fault(spin.fault)}")
    elif spin.cycle:
        loop = Listing("The loop", list(map(Item, spin.cycle)))
    marks = (
        {} if spin.shared_frame is None or spin.fault else {spin.shared_frame: "in every sample"}
    )
    stack = marked_stack("Stack", spin.stack, marks)
    evidence = Pair(stack, loop, has_calls_first=True) if loop else stack
    return [evidence, *fork_section(spin.ancestry), Facts(_facts(spin))]


def describe_loop(spin: Spin) -> str:
    if spin.kind == SpinKind.FAULT:
        return f"the same fault, handled and repeated {spin.per_second:,.0f} times a second"
    if spin.kind == SpinKind.CPU:
        return "a loop with no system calls"
    cycle = counted(len(spin.cycle), "system call")
    return f"a loop of {cycle} that makes no progress, at {spin.per_second:,.0f} calls a second"


def spin_advice(spin: Spin) -> str:
    place, calls = _place(spin), " ".join(spin.cycle)
    if spin.kind == SpinKind.FAULT:
        return (
            f"the signal's handler returns without removing the fault. Fix {place}, and let the "
            "handler end the process."
        )
    if not spin.ancestry.has_execed and spin.ancestry.fork_stack:
        return (
            f"the child is stuck between fork and exec, in {place}. It probably waits for "
            "something that only the parent has, such as another thread: move that work out of "
            "the child."
        )
    if spin.kind == SpinKind.CPU:
        return (
            "a long computation looks the same. If it should be over by now, check the exit "
            f"condition in {place}."
        )
    if "EMFILE" in calls or "ENFILE" in calls:
        return (
            f"it has run out of descriptors, and {place} retries at once. Look for a descriptor "
            "leak, or raise the limit."
        )
    if any(call.startswith(("read", "recv")) and call.endswith("= 0") for call in spin.cycle):
        return f"{place} keeps reading a descriptor that is at end of file. It should close it."
    if "= -1" in calls:
        return f"{place} retries a failing call at once. It should wait, or give up."
    return f"{place} waits for something by polling. Find out what should have happened by now."


def _place(spin: Spin) -> str:
    """The innermost shared function that is the program's own."""
    own, frames = own_frame_index(spin.stack), spin.stack.frames
    return describe_frame(frames[max(own or 0, spin.shared_frame or 0)]) if frames else "the loop"


def _headline(run: Run, spin: Spin) -> str:
    who = f"{spin.name} ({spin.pid})"
    if spin.tid != spin.pid:
        who = f"Thread {spin.tid} of {who}"
    if spin.ancestry.generation:
        relation = "child" if spin.ancestry.generation == 1 else "descendant"
        who += f", a {relation} of {run.process(spin.ancestry.root)},"
    verb = "is spinning" if spin.ended_at is None else "was spinning"
    text = (
        f"{who} {verb} at {spin.cpu_share:.0%} of a CPU in {_place(spin)}: {describe_loop(spin)}."
    )
    if spin.ended_at is not None:
        text += f" That stopped after about {format_duration(spin.ended_at - spin.found_at)}."
    return text


def _facts(spin: Spin) -> list[tuple[str, str]]:
    ancestry = spin.ancestry
    origin = (
        "it has exec'd since its fork"
        if ancestry.has_execed
        else "it has not exec'd since its fork"
    )
    if ancestry.seconds_after_fork is not None:
        origin += f", {format_duration(ancestry.seconds_after_fork)} earlier"
    waiters = [f"{each.name} ({each.pid}), in {describe_wait(each)}" for each in spin.waiters]
    sigterm = _SIGTERM[spin.sigterm] + (
        ". One is pending already" if spin.sigterm_is_pending else ""
    )
    return [("Exec", origin), ("Awaited by", "; ".join(waiters) or "nobody"), ("SIGTERM", sigterm)]
