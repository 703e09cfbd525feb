"""What every report says about its run."""

from tracer.analysis.filters import filter_counts
from tracer.capture.model.run import Dropped, Run
from tracer.render.caveat_words import describe_caveat
from tracer.render.sections import Row
from tracer.render.text import join_words
from tracer.render.words import describe_ending, describe_filter
from tracer.units import counted


def subject_of(run: Run) -> str:
    processes = run.processes
    return str(processes[0]) if len(processes) == 1 else f"the {len(processes)} processes"


def endings(run: Run) -> list[str]:
    """A sentence for the processes that were killed, which is often the incident itself."""
    killed = [(each, each.ending) for each in run.processes if each.ending and each.ending.signal]
    if not killed:
        return []
    others = f", and {counted(len(killed) - 1, 'other')} ended by a signal too" * (len(killed) > 1)
    first, ending = killed[0]
    who = first if len(run.processes) > 1 else "It"
    return [f"{who} {describe_ending(ending)}{others}: the figures are from just before."]


def describe_drops(dropped: Dropped) -> str:
    counts = {"allocation": dropped.allocations, "stack": dropped.stacks, "event": dropped.events}
    return (
        join_words([counted(count, noun) for noun, count in counts.items() if count]) or "nothing"
    )


def run_facts(run: Run) -> list[Row]:
    return [
        ("Dropped", describe_drops(run.dropped)),
        *(("Not seen", describe_caveat(gap)) for gap in run.gaps),
        *(("Note", describe_caveat(note)) for note in run.notes),
    ]


def qualifier_of(*runs: Run) -> str | None:
    """Returns the warning that a filtered report opens with."""
    total = filter_counts(*runs)
    if any(run.filtered for run in runs) and not (total.kept or total.left_out):
        return "There are no stacks for --focus or --ignore to filter."
    return f"{describe_filter(total)} This is about the rest." if total.left_out else None
