"""The `memtrace` command, and the one place that turns failures into messages."""

import gc
import os
import sys

import click

import tracer
from tracer.cli.diff import diff
from tracer.cli.doctor import doctor
from tracer.cli.forkcrash import forkcrash
from tracer.cli.leaks import leaks
from tracer.cli.report import report
from tracer.cli.rss import rss
from tracer.cli.spin import spin
from tracer.cli.syscalls import syscalls
from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(tracer.__version__, prog_name="memtrace")
def memtrace() -> None:
    """Investigate a live Linux process, with no restart, rebuild or kernel headers."""


for command in (leaks, forkcrash, spin, syscalls, rss, report, diff, doctor):
    memtrace.add_command(command)


def main() -> None:
    # numpy's BLAS would start a thread for each CPU, and memtrace never calls it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A capture is millions of objects with no cycles, which the collector would scan many times.
    gc.set_threshold(200_000)
    try:
        memtrace(prog_name="memtrace")
    except MemtraceError as error:
        terminal.fail(error.cause, error.remedy)
        sys.exit(1)
    except OSError as error:
        subject = f" ({error.filename})" if error.filename else ""
        terminal.fail(
            f"{error.strerror or error}{subject}.", "Run `sudo memtrace doctor` to check this host."
        )
        sys.exit(1)
