"""Suppression files are read as their own tools read them."""

import random
from pathlib import Path

import pytest
from harness import build, held_by, memtrace, report_of
from witnesses import valgrind_summary

from tracer.capture.suppressions import parse_rules, read_rules
from tracer.errors import MemtraceError

VALGRIND = """\
# A comment
{
   by name
   Memcheck:Leak
   match-leak-kinds: definite
   fun:malloc
   fun:by_mall?c
}
{
   through any frames
   Memcheck:Leak
   fun:*alloc
   ...
   fun:by_large*
   obj:*/family
}
{
   only if reachable, which it is not
   Memcheck:Leak
   match-leak-kinds: reachable
   fun:calloc
}
{
   another kind of error
   Memcheck:Param
   write(buf)
   fun:main
}
"""


def suppressed(tmp_path, content):
    (tmp_path / "rules").write_bytes(content)
    report = report_of("leaks", "--suppress", tmp_path / "rules", "--", build("family.c"))
    return report, {each["rule"]: (each["bytes"], each["count"]) for each in report["suppressed"]}


def test_what_is_suppressed_equals_valgrinds(tmp_path):
    report, rules = suppressed(tmp_path, VALGRIND.encode())
    assert rules == {"by name": (1313, 101), "through any frames": (5 << 20, 5)}
    assert held_by(report, "by_malloc") == (0, 0)
    witness = valgrind_summary(f"--suppressions={tmp_path}/rules", build("family.c"))
    assert witness["suppressed"] == (1313 + (5 << 20), 106)


def test_leak_sanitizers_format(tmp_path):
    _, rules = suppressed(
        tmp_path, b"# A comment\nleak:^by_calloc$\nleak:y_*_of_nul\nleak:^y_malloc\n"
    )
    assert rules == {"leak:^by_calloc$": (5253, 103), "leak:y_*_of_nul": (2507, 109)}


def test_suppressed_bytes_are_shown_and_pass_the_check(tmp_path):
    (tmp_path / "rules").write_text("leak:family.c\n")
    result = memtrace("leaks", "--check", "--suppress", tmp_path / "rules", "--", build("family.c"))
    assert result.returncode == 0
    assert "Suppressed  5.3 MiB in 944 blocks by leak:family.c" in result.stdout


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
