"""Each BPF file includes what it uses."""

import pytest

from tracer.abi import BPF_SOURCES
from tracer.kernel.compiler import compile_files

FILES = sorted(str(each.relative_to(BPF_SOURCES)) for each in BPF_SOURCES.rglob("*.c"))


@pytest.mark.parametrize("name", FILES)
def test_it_compiles_alone_with_no_warning(name):
    assert compile_files([name])["warnings"] == []


def test_a_warning_would_be_seen(tmp_path):
    (path := tmp_path / "careless.c").write_text("int run(void *context) { int idle; return 0; }")
    (warning,) = compile_files([str(path)])["warnings"]
    assert "unused variable 'idle'" in warning
