"""Lays sections out as HTML. Whatever they hold stays text."""

import html
from collections.abc import Sequence

from tracer.render.sections import (
    Facts,
    Listing,
    Pair,
    Paragraph,
    RankedStack,
    Section,
    Table,
    TitledStack,
)
from tracer.render.stack_text import stack_lines
from tracer.render.text import printable
from tracer.render.text_layout import item_lines


def html_of(section: Section) -> str:
    match section:
        case Paragraph():
            return element("p", section.text)
        case Facts():
            rows = "".join(
                element("dt", label) + element("dd", text) for label, text in section.rows
            )
            return element("h3", section.heading or "") + f"<dl>{rows}</dl>" * bool(rows)
        case Table():
            return _table(section)
        case RankedStack():
            heading = element("h4", f"{section.rank}. {section.title}") + element(
                "p", section.details
            )
            return _panel(heading, [*stack_lines(section.stack, ""), *section.blocks])
        case TitledStack():
            return _panel(
                element("h4", section.title), stack_lines(section.stack, "", section.marks)
            )
        case Listing():
            return _panel(element("h4", section.title), item_lines(section, ""))
        case Pair():
            return f'<div class="pair">{html_of(section.stack)}{html_of(section.calls)}</div>'


def element(tag: str, text: str) -> str:
    """Returns nothing for an empty text."""
    return f"<{tag}>{escaped(text)}</{tag}>" if text else ""


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _panel(heading: str, lines: Sequence[str]) -> str:
    body = "\n".join(map(escaped, lines))
    return f'<div class="panel">{heading}{f"<pre>{body}</pre>" * bool(body)}</div>'


def _table(table: Table) -> str:
    styles = [' class="number"' * (side == ">") for side in table.alignment]

    def row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(styles, map(escaped, cells), strict=True)
        return "<tr>" + "".join(f"<{tag}{style}>{cell}</{tag}>" for style, cell in pairs) + "</tr>"

    headings, *rows = table.rows
    return f"<table>{row('th', headings)}{''.join(row('td', each) for each in rows)}</table>"
