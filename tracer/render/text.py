"""What all text reports share: their width, their header, and safety from hostile names."""

import textwrap
from collections.abc import Iterable, Sequence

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
    """Lines up the rows in columns. `alignment` has a `<` or `>` for each column."""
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


def document(sections: Iterable[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines) + "\n"


def _escape(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def wrapped(text: str, indent: str) -> list[str]:
    """Breaks one long line, such as a system call, and indents the rest a little more."""
    return paragraph(text, indent + "    ", indent)
