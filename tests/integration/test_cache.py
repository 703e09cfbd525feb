"""The cache is used only where root alone can write, and only while it is intact."""

import os
import shutil
import sys

import pytest
from harness import ROOT, output_of

from tracer import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMTRACE_CACHE", str(tmp_path / "cache"))
    assert cache.cached("test", "key", lambda: b"first") == b"first"
    return tmp_path / "cache"


def test_a_result_is_reused(folder):
    assert cache.cached("test", "key", lambda: b"second") == b"first"
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: folder.chmod(0o777),
        lambda folder: os.chown(folder, 65534, 0),
        lambda folder: os.truncate(next(folder.iterdir()), 35),
    ],
    ids=["writable", "foreign", "truncated"],
)
def test_an_untrustworthy_entry_is_ignored(folder, spoil):
    spoil(folder)
    assert cache.cached("test", "key", lambda: b"second") == b"second"


def test_old_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100)
    os.utime(next(folder.iterdir()), (0, 0))
    (folder / "notes.txt").write_bytes(bytes(1000))
    cache.cached("test", "other", lambda: bytes(50))
    assert sorted(each.stat().st_size for each in folder.iterdir()) == [82, 1000]


@pytest.mark.parametrize("changed", ["bpf/include/linux/kconfig.h", "tracer/kernel/bcc_compile.py"])
def test_bytecode_is_compiled_again_when_an_input_changes(folder, tmp_path, changed):
    for part in ("bpf", "tracer"):
        shutil.copytree(ROOT / part, tmp_path / part)
    script = "from tracer.kernel.compiler import compile_files; compile_files(['memory/peek.c'])"

    def entries():
        assert output_of(sys.executable, "-c", script, cwd=tmp_path).stderr == ""
        return len(list(folder.glob("bpf-*")))

    assert entries() == 1
    assert entries() == 1
    (tmp_path / changed).write_text((tmp_path / changed).read_text() + "\n")
    assert entries() == 2
