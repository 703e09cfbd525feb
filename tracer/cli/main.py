"""The `memtrace` command, and the one place that turns failures into messages."""

import gc
import importlib
import os
import pkgutil
import sys
import traceback
from pathlib import Path

import click

import tracer
from tracer.cli import commands
from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError, is_out_of_descriptors

_PLACES_SHOWN = 4


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(tracer.__version__, prog_name="memtrace")
def memtrace() -> None:
    """Investigate a live Linux process, with no restart, rebuild or kernel headers."""


for name in (module.name for module in pkgutil.iter_modules(commands.__path__)):
    memtrace.add_command(getattr(importlib.import_module(f"{commands.__name__}.{name}"), name))


def main() -> None:
    # numpy's BLAS would start a thread for each CPU, and memtrace never calls it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A capture is millions of objects with no cycles, which the collector would scan many times.
    gc.set_threshold(200_000)
    # A file of memtrace's own must never take the number of a stream that was closed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    try:
        memtrace(prog_name="memtrace")
    except Exception as error:
        terminal.fail(*_explain(error))
        sys.exit(1)
    finally:
        terminal.flush()


def _explain(error: Exception) -> tuple[str, str]:
    """Its cause and its remedy."""
    if isinstance(error, MemtraceError):
        return error.cause, error.remedy
    if isinstance(error, OSError) and is_out_of_descriptors(error):
        return (
            "It has run out of file descriptors, and may not raise its limit.",
            "Raise the hard limit, as with `ulimit -n 65536`, or trace fewer processes.",
        )
    if isinstance(error, OSError) and error.errno:
        subject = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror}{subject}.", "Run `sudo memtrace doctor` to check this host."
    if isinstance(error, MemoryError):
        return "It has run out of memory.", "Free some, or raise the limit that it runs under."
    package = Path(tracer.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    places = [
        f"{Path(each.filename).relative_to(package)}:{each.lineno}"
        for each in reversed(frames)
        if Path(each.filename).is_relative_to(package)
    ]
    return (
        f"This is a bug in memtrace {tracer.__version__}: {type(error).__name__}: {error}, at "
        f"{', '.join(places[:_PLACES_SHOWN])}.",
        "Please report it, with this message and the command that you ran.",
    )
