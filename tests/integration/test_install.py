"""An installed memtrace runs with no checkout, and with a cold cache."""

import json
import os

from harness import ROOT, build, held_by, output_of


def test_the_installed_command_traces(tmp_path):
    installed = output_of(ROOT / "scripts/install", env=os.environ | {"PREFIX": str(tmp_path)})
    assert installed.returncode == 0, installed.stderr
    assert list(tmp_path.glob("memtrace/lib/*/site-packages/tracer/bpf/include/linux/kconfig.h"))

    environment = {"PATH": "/usr/bin:/bin", "MEMTRACE_CACHE": str(tmp_path / "cache")}
    command = (tmp_path / "bin/memtrace", "leaks", "--json", "--", build("family.c"))
    result = output_of(*command, cwd="/", env=environment)
    assert held_by(json.loads(result.stdout), "by_malloc") == (1313, 101)
