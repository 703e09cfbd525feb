"""Reading suppression files."""

import random
from pathlib import Path

import pytest
from harness import PROGRAMS

from tracer.analysis.suppressions import parse_rules, read_rules
from tracer.errors import MemtraceError

VALGRIND = (PROGRAMS / "family.supp").read_text()


@pytest.mark.parametrize(
    "name", ["/usr/share/glib-2.0/valgrind/glib.supp", "/usr/libexec/valgrind/default.supp"]
)
def test_installed_files_however_they_are_saved(tmp_path, name):
    rules = read_rules(Path(name))
    saved = "\ufeff" + Path(name).read_text().replace("\n", " \r\n\r\n").replace("fun:", "FUN:")
    (tmp_path / "saved").write_bytes(saved.encode())
    assert read_rules(tmp_path / "saved") == rules != []


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("leak:a\n\nrace:b", 3),
        ("{\nname\nMemcheck:Leak\nfunc:x\n}", 4),
        ("\n{\nname\nMemcheck:Leak\nfun:x", 2),
    ],
)
def test_a_bad_line_is_named(text, line):
    with pytest.raises(MemtraceError, match=f"my.supp, line {line}:"):
        parse_rules(text, "my.supp")


def test_any_text_is_read_or_refused():
    generator, outcomes = random.Random(10), set()
    lines = [*VALGRIND.splitlines(), "leak:[", "leak:", ":", "\0"]
    for _ in range(5000):
        text = VALGRIND.splitlines()
        text[generator.randrange(len(text))] = generator.choice(lines)
        try:
            outcomes.add(len(parse_rules("\n".join(text), "file")) > 0)
        except MemtraceError:
            outcomes.add(False)
    assert outcomes == {True, False}
