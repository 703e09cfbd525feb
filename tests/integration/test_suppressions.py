"""Suppression files are read as their own tools read them."""

import os
import shutil

import pytest
from harness import PROGRAMS, build, held_by, library, memtrace, output_of, report_of
from witnesses import valgrind_summary

VALGRIND = (PROGRAMS / "family.supp").read_text()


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


def left_by(rules, tmp_path, plugin):
    (tmp_path / "rules").write_text(rules)
    command = ("sh", "-c", 'KEEP_LAST=1 exec "$@" >&2', "-", build("reloads.c"), plugin)
    report = report_of("leaks", "--suppress", tmp_path / "rules", "--", *command)
    return held_by(report, "plugin_work", "lost_")[1]


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "vendor/lib").mkdir(parents=True)
    return shutil.copy(library("plugin.c", "libjob.so"), tmp_path / "vendor/lib")


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("{}/vendor/lib/*", True),
        ("*/lib/libjo?.so", True),
        ("/opt/vendor/lib/*", False),
        ("{}/other/libjob.so", False),
        ("libjob.so", False),
    ],
)
def test_a_folder_counts_as_in_valgrind(tmp_path, plugin, pattern, matches):
    rule = f"{{\nvendor\nMemcheck:Leak\n...\nobj:{pattern.format(tmp_path)}\n}}\n"
    assert left_by(rule, tmp_path, plugin) == (0 if matches else 1009)
    flag, environment = f"--suppressions={tmp_path}/rules", os.environ | {"KEEP_LAST": "1"}
    witness = valgrind_summary(flag, build("reloads.c"), plugin, env=environment)
    assert (witness["suppressed"][1] >= 1009) == matches


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("{}/vendor/lib/", True),
        ("vendor/*/libjob.so$", True),
        ("tests/programs/plugin.c", True),
        ("/opt/vendor/lib/", False),
        ("^libjob.so", False),
        ("libjo?.so", False),
    ],
)
def test_a_path_counts_as_in_leak_sanitizer(tmp_path, plugin, pattern, matches):
    rule = f"leak:{pattern.format(tmp_path)}\n"
    assert left_by(rule, tmp_path, plugin) == (0 if matches else 1009)
    settings = {"KEEP_LAST": "1", "LSAN_OPTIONS": f"suppressions={tmp_path}/rules"}
    witness = output_of(build("reloads.c", "-fsanitize=leak"), plugin, env=os.environ | settings)
    assert ("in plugin_inner" not in witness.stderr) == matches
