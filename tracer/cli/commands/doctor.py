"""`memtrace doctor`."""

import contextlib
from collections.abc import Iterator

import click

from tracer.cli.terminal import terminal
from tracer.errors import MemtraceError
from tracer.render.text import document, facts
lazy from tracer import cache
lazy from tracer.kernel.calibration import measure_traps
lazy from tracer.kernel.programs import PERF_UPROBE
lazy from tracer.kernel.requirements import CHECKS
lazy from tracer.recording.blocks.tables import HEAP_FILES
lazy from tracer.recording.channel import KernelChannel


@click.command()
def doctor() -> None:
    """Check that this host can be traced, by loading a real probe.

    \b
    Example:
      sudo memtrace doctor
    """

    rows = []
    for check in CHECKS:
        try:
            rows.append(("ok", check()))
        except MemtraceError as error:
            rows.append(("FAILED", f"{error.cause} {error.remedy}"))
    if all(result == "ok" for result, _ in rows):
        try:
            for row in _try_probes():
                rows.append(row)
        except MemtraceError as error:
            rows.append(("FAILED", f"{error.cause} {error.remedy}"))

    is_ready = all(result != "FAILED" for result, _ in rows)
    verdict = "This host can be traced." if is_ready else "This host cannot be traced yet."
    terminal.report([document([[verdict], facts(rows)])])
    if not is_ready:
        raise SystemExit(1)


def _try_probes() -> Iterator[tuple[str, str]]:

    with contextlib.closing(KernelChannel(HEAP_FILES)) as kernel:
        programs = kernel.programs
        for name in ("on_call", "on_function_exit", "on_free_chain"):
            programs.load(name, PERF_UPROBE)
        programs.attach_tracepoint("sched_process_exit", "on_exit")
        yield "ok", "the programs compile, pass the verifier and attach"
        try:
            costs = measure_traps(programs)
        except OSError as error:
            raise MemtraceError(
                f"The kernel refused a probe: {error.strerror}.",
                "Run memtrace on the host, or in a container started with `--privileged`.",
            ) from None
        yield (
            "ok",
            f"a probe fires, and costs {costs.emulated:,.0f} to {costs.stepped:,.0f} ns",
        )
    if cache.usable():
        yield "ok", f"cache at {cache.folder()}"
    else:
        yield (
            "note",
            f"no cache, so starts are slower: only root may be able to write {cache.folder()}",
        )
