"""The report of `spin`, as text."""

from tracer.capture.blame import own_frame_index
from tracer.capture.children import Spin, SpinsCapture
from tracer.capture.run import Run
from tracer.render.process_text import describe_fault, fork_section, marked_stack
from tracer.render.stack_text import describe_frame
from tracer.render.text import (
    document,
    facts,
    join_words,
    paragraph,
    run_facts,
    subject_of,
    wrapped,
)
from tracer.units import counted, format_duration

_SIGTERM = {
    "default": "would end it",
    "blocked": "is blocked, so it would wait for ever. Only SIGKILL works",
    "ignored": "is ignored. Only SIGKILL works",
    "caught": "is caught. If its handler only sets a flag that this loop never reads, "
    "only SIGKILL works",
}
_MAX_BUSY_SHOWN = 8


def spins_report(capture: SpinsCapture) -> str:
    run, rows = capture.run, run_facts(capture.run)
    if capture.busy:
        names = join_words(capture.busy[:_MAX_BUSY_SHOWN])
        rows.insert(0, ("Busy", f"{names}: much CPU, but getting work done"))
    if capture.spins:
        *sections, advice = [lines for spin in capture.spins for lines in spin_sections(run, spin)]
        return document([*sections, facts(rows), advice])
    if run.processes:
        verdict = (
            f"No thread of {subject_of(run)} was spinning, in {format_duration(run.duration)}."
        )
    else:
        verdict = "No process is burning CPU right now."
    advice = ["Next: if it comes and goes, leave `memtrace spin -p PID` running until it does."]
    return document([paragraph(verdict), facts(rows), advice])


def spin_sections(run: Run, spin: Spin) -> list[list[str]]:
    return [
        paragraph(_headline(run, spin)),
        *spin_evidence(spin),
        paragraph(f"Next: {spin_advice(spin)}"),
    ]


def spin_evidence(spin: Spin) -> list[list[str]]:
    loop = []
    if spin.fault:
        loop = wrapped(f"Each time: {describe_fault(spin.fault)}", "  ")
    elif spin.cycle:
        loop = ["  The loop", *(line for call in spin.cycle for line in wrapped(call, "    "))]
    marks = (
        {} if spin.shared_frame is None or spin.fault else {spin.shared_frame: "in every sample"}
    )
    stack = ["  Stack", *marked_stack(spin.stack, marks)]
    return [loop, stack, fork_section(spin.birth), facts(_facts(spin))]


def describe_loop(spin: Spin) -> str:
    if spin.kind == "fault":
        return f"the same fault, handled and repeated {spin.per_second:,.0f} times a second"
    if spin.kind == "cpu":
        return "a loop with no system calls"
    cycle = counted(len(spin.cycle), "system call")
    return f"a loop of {cycle} that makes no progress, at {spin.per_second:,.0f} calls a second"


def spin_advice(spin: Spin) -> str:
    place, calls = _place(spin), " ".join(spin.cycle)
    if spin.kind == "fault":
        return (
            f"the signal's handler returns without curing the fault. Mend {place}, and let the "
            "handler end the process."
        )
    if not spin.birth.has_execed and spin.birth.fork_stack:
        return (
            f"the child is stuck between fork and exec, in {place}. It probably waits for "
            "something "
            "that only the parent has, such as another thread: move that work out of the child."
        )
    if spin.kind == "cpu":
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
    if spin.birth.generation:
        relation = "child" if spin.birth.generation == 1 else "descendant"
        who += f", a {relation} of {run.process(spin.birth.root)},"
    verb = "is spinning" if spin.ended_at is None else "was spinning"
    text = (
        f"{who} {verb} at {spin.cpu_share:.0%} of a CPU in {_place(spin)}: {describe_loop(spin)}."
    )
    if spin.ended_at is not None:
        text += f" That stopped after about {format_duration(spin.ended_at - spin.found_at)}."
    return text


def _facts(spin: Spin) -> list[tuple[str, str]]:
    birth = spin.birth
    origin = (
        "it has exec'd since its fork" if birth.has_execed else "it has not exec'd since its fork"
    )
    if birth.seconds_after_fork is not None:
        origin += f", {format_duration(birth.seconds_after_fork)} earlier"
    waiters = [f"{each.name} ({each.pid}), in {each.how}" for each in spin.waiters]
    sigterm = _SIGTERM[spin.sigterm] + (
        ". One is pending already" if spin.sigterm_is_pending else ""
    )
    return [("Exec", origin), ("Awaited by", "; ".join(waiters) or "nobody"), ("SIGTERM", sigterm)]
