"""Lays sections out as text."""

from collections.abc import Iterable

from tracer.render.sections import (
    Facts,
    Listing,
    Pair,
    Paragraph,
    RankedStack,
    Report,
    Section,
    Table,
    TitledStack,
    next_step,
)
from tracer.render.stack_text import stack_lines
from tracer.render.text import WIDTH, document, facts, paragraph, table, wrapped


def report_text(report: Report) -> str:
    opening = [Paragraph(each) for each in (report.qualifier, report.opening) if each]
    text = sections_text([*opening, *report.sections, next_step(report.advice)])
    return f"{report.stream}\n{text}" if report.stream else text


def sections_text(sections: Iterable[Section]) -> str:
    return document(map(lines_of, sections))


def news_text_of(sections: Iterable[Section]) -> str:
    """Lays out the findings that are printed as they come, ahead of the final report."""
    return f"{sections_text(sections)}\n{' still tracing '.center(WIDTH, '-')}\n\n"


def lines_of(section: Section) -> list[str]:
    match section:
        case Paragraph():
            return paragraph(section.text)
        case Facts():
            return [*[f"== {section.heading} =="] * bool(section.heading), *facts(section.rows)]
        case Table():
            return table(section.rows, section.alignment)
        case RankedStack():
            return [
                *paragraph(section.title, "    ", f"{section.rank:2}. "),
                *paragraph(section.details, "    "),
                *stack_lines(section.stack, " " * 6),
                *(f"    {each}" for each in section.blocks),
            ]
        case TitledStack():
            return [
                *wrapped(section.title, "  "),
                *stack_lines(section.stack, "    ", section.marks),
            ]
        case Listing():
            return [*wrapped(section.title, "  "), *item_lines(section, "    ")]
        case Pair():
            stack, calls = lines_of(section.stack), lines_of(section.calls)
            return [*calls, "", *stack] if section.has_calls_first else [*stack, "", *calls]


def item_lines(listing: Listing, indent: str) -> list[str]:
    lines = []
    for item in listing.items:
        lines += wrapped(item.text, indent)
        lines += stack_lines(item.stack, indent + "    ") if item.stack else []
    return lines
