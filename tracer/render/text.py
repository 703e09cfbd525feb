"""What all text reports share: their width, their header, and safety from hostile names."""

import textwrap
from collections.abc import Iterable, Sequence

from tracer.capture.run import Dropped, Run
from tracer.units import counted

WIDTH = 100


def printable(text: str) -> str:
    """Spells out control characters and stray bytes, so that a name stays text in a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def paragraph(text: str, indent: str = "", first: str | None = None) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent if first is None else first,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )


def facts(rows: Iterable[tuple[str, str]], indent: str = "  ") -> list[str]:
    """Labels in a column, each followed by its text."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    return [
        line
        for label, text in rows
        for line in paragraph(text, indent + " " * width, indent + label.ljust(width))
    ]


def table(rows: Sequence[Sequence[str]], alignment: str, indent: str = "  ") -> list[str]:
    """`alignment` has a `<` or `>` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        indent
        + "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignment, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def clip(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else f"{text[: max(0, width - 3)]}..."


def join_words(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def subject_of(run: Run) -> str:
    processes = run.processes
    return str(processes[0]) if len(processes) == 1 else f"the {len(processes)} processes"


def endings(run: Run) -> list[str]:
    """A sentence for the processes that were killed, which is often the incident itself."""
    killed = [each for each in run.processes if (each.ending or "").startswith("was killed")]
    if not killed:
        return []
    others = f", and {counted(len(killed) - 1, 'other')} ended by a signal too" * (len(killed) > 1)
    who = killed[0] if len(run.processes) > 1 else "It"
    return [f"{who} {killed[0].ending}{others}: the figures are from just before."]


def describe_drops(dropped: Dropped) -> str:
    counts = {"allocation": dropped.allocations, "stack": dropped.stacks, "event": dropped.events}
    return (
        join_words([counted(count, noun) for noun, count in counts.items() if count]) or "nothing"
    )


def run_facts(run: Run) -> list[tuple[str, str]]:
    return [
        ("Dropped", describe_drops(run.dropped)),
        *(("Not seen", gap) for gap in run.gaps),
        *(("Note", note) for note in run.notes),
    ]


def document(sections: Iterable[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines) + "\n"


def _escape(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def wrapped(text: str, indent: str) -> list[str]:
    """One long line, such as a system call, continued a little further in."""
    return paragraph(text, indent + "    ", indent)
