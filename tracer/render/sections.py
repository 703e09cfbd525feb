"""A report before it is laid out. The text and the page are both made from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracer.capture.model.stacks import Stack

Row = tuple[str, str]


@dataclass(frozen=True)
class Paragraph:
    """Running text."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Labels, each with its text. A heading names the process that they are about."""

    rows: Sequence[Row]
    heading: str | None = None


@dataclass(frozen=True)
class Table:
    """Its first row has the headings. `alignment` has a `<` or `>` for each column."""

    rows: Sequence[Sequence[str]]
    alignment: str


@dataclass(frozen=True)
class RankedStack:
    """One entry of a ranking: what a stack holds, or how that has changed."""

    rank: int
    title: str
    details: str
    stack: Stack
    blocks: Sequence[str] = ()


@dataclass(frozen=True)
class TitledStack:
    """A stack as evidence. `marks` has a remark for some frames, by their index."""

    title: str
    stack: Stack
    marks: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Item:
    """One line of a listing, such as a system call."""

    text: str
    stack: Stack | None = None


@dataclass(frozen=True)
class Listing:
    """A title, and the items under it if it has any."""

    title: str
    items: Sequence[Item] = ()


@dataclass(frozen=True)
class Pair:
    """A stack and the calls that go with it, which stand side by side where there is room."""

    stack: TitledStack
    calls: Listing
    has_calls_first: bool = False


Section = Paragraph | Facts | Table | RankedStack | TitledStack | Listing | Pair


@dataclass(frozen=True)
class Report:
    """The verdict, the evidence for it, and the next step."""

    opening: str
    sections: Sequence[Section]
    advice: str
    # What the reader must know before the opening, such as that a filter was applied.
    qualifier: str | None = None
    # Lines that come before all else, in the text alone.
    stream: str = ""


def next_step(advice: str) -> Paragraph:
    return Paragraph(f"Next: {advice}")
