"""findings in healthy daemons under a steady load, of which there should be none"""

import os
import shutil
import tempfile
import time
from pathlib import Path

from harness import report_of

from benchmarks.daemons import DAEMONS
from benchmarks.measure import heading, row

RUNS, SECONDS, WARMING_SECONDS = 10, 6, 30


def measure(start):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 65534, 65534)
        Path(folder).chmod(0o755)
        with start(Path(folder)) as pid:
            time.sleep(WARMING_SECONDS)
            return [report_of("leaks", "-f", "-d", SECONDS, "-p", pid) for _ in range(RUNS)]


def run():
    heading("daemon", "runs", "with the probes taken off", "with a finding", "the first of those")
    for program, start in DAEMONS.items():
        if not shutil.which(program):
            row(start.__name__, "not installed", "", "", "")
            continue
        reports = measure(start)
        cut = sum("cut short" in each["summary"] for each in reports)
        found = [each["summary"] for each in reports if each["findings"]]
        row(start.__name__, len(reports), cut, len(found), (*found, "")[0])
