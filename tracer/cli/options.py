"""The options that every tracing command takes, and the types of their values."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tracer.units import parse_duration, parse_size
lazy from tracer.analysis.checking import FailOn
lazy from tracer.process.proc.cgroups import find_cgroup, find_unit

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value that a function parses, or refuses with ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_pids(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not words:
        raise ValueError("it is empty. If it came from pidof, no process has that name.")
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or int(word) == 0:
            raise ValueError(f"{word!r} is not a process id. To select by name, use -n.")
    return tuple(map(int, words))


SIZE = Parsed("size", parse_size)
DURATION = Parsed("time", parse_duration)


@dataclass(frozen=True)
class TraceOptions:
    """The values of the options that all tracing commands share."""

    pids: tuple[int, ...]
    names: tuple[str, ...]
    command: tuple[str, ...]
    wait: bool
    duration: float | None
    as_json: bool
    check: bool
    write: Path | None
    force: bool
    cgroups: tuple[Path, ...]

    @property
    def has_target(self) -> bool:
        return bool(self.pids or self.names or self.command or self.cgroups)


class TraceCommand(click.Command):
    """Takes the command to launch only from after `--`, so that a stray word is never run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = tuple(args[split + 1 :])
        ctx.allow_extra_args = True
        if (extra := super().parse_args(ctx, args[:split])) and not ctx.resilient_parsing:
            ctx.fail(f"Unexpected {extra[0]!r}. Give a target as -p PID, -n NAME or -- COMMAND.")
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def combine(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, d: d(f), reversed(decorators), function)


check_option = click.option(
    "--check",
    is_flag=True,
    help="Exit with status 3 if there is a finding, or 1 if not everything could be checked.",
)


def _parse_faults(text: str) -> frozenset[FailOn]:
    try:
        return frozenset(FailOn(word.strip()) for word in text.lower().split(","))
    except ValueError:
        raise ValueError(f"{text!r} is not a list of {', '.join(FailOn)}.") from None


fail_on_option = click.option(
    "--fail-on",
    type=Parsed("list", _parse_faults),
    help="What --check fails on: lost, growth, fragmentation, or several.  [default: lost]",
)
payloads_option = click.option(
    "--payloads",
    is_flag=True,
    help="Show the arguments of each exec, and the first 64 bytes read or written. They may be "
    "secret.",
)

target_options = combine(
    click.option(
        "-p",
        "--pid",
        "pids",
        type=Parsed("pid", _parse_pids),
        multiple=True,
        help="A process to look at. Repeat it, or give a list: 1,2.",
    ),
    click.option(
        "-n",
        "--name",
        "names",
        metavar="NAME",
        multiple=True,
        help="Every process of this name. Repeatable; takes shell wildcards.",
    ),
    click.option(
        "--cgroup",
        "cgroups",
        metavar="PATH",
        multiple=True,
        help="Every process in this cgroup, such as a container's.",
    ),
    click.option(
        "--unit", "units", metavar="NAME", multiple=True, help="Every process of this systemd unit."
    ),
)
output_options = combine(
    click.option(
        "-w",
        "--write",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Also save a capture (.mtrace).",
    ),
    click.option("--force", is_flag=True, help="Let -w replace an existing file."),
    click.option("--json", "as_json", is_flag=True, help="Print the final report as JSON."),
    check_option,
)
_shared = combine(
    target_options,
    click.option("--wait", is_flag=True, help="Wait until a process has the name."),
    click.option("-d", "--duration", type=DURATION, help="Stop after this long: 30, 30s, 5m, 18h."),
    output_options,
)


def cgroups_of(paths: Iterable[str], units: Iterable[str]) -> tuple[Path, ...]:
    return (*map(find_cgroup, paths), *map(find_unit, units))


def trace_command(*, needs_target: bool = True) -> Callable[[Callable[..., None]], click.Command]:
    """Makes a command of a function whose first parameter is the TraceOptions."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(pids: tuple[tuple[int, ...], ...], **values: Any) -> None:
            context = click.get_current_context()
            shared = {
                name: values.pop(name)
                for name in ("names", "wait", "duration", "as_json", "check", "write", "force")
            }
            shared["cgroups"] = cgroups_of(values.pop("cgroups"), values.pop("units"))
            options = TraceOptions(sum(pids, ()), command=context.meta["command"], **shared)
            if needs_target and not options.has_target:
                context.fail(
                    "Say what to trace: -p PID, -n NAME or -- COMMAND; or --unit or --cgroup."
                )
            if options.wait and not options.names:
                context.fail("--wait waits for a name: give one with -n.")
            function(options, **values)

        return click.command(cls=TraceCommand)(_shared(run))

    return decorate


view_options = combine(
    click.option(
        "-T",
        "--top",
        type=click.IntRange(min=1),
        metavar="N",
        help="List this many stacks, also those that are no finding.",
    ),
    click.option(
        "--sort",
        type=click.Choice(["size", "count"], case_sensitive=False),
        default="size",
        show_default=True,
        help="Rank stacks by their bytes or by their blocks.",
    ),
)

suppress_option = click.option(
    "--suppress",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="Leave out the stacks that a valgrind or LeakSanitizer suppression file names.",
)


def _parse_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}.") from None


def format_options(*formats: str) -> Decorator:
    """Adds the options for output formats to a command that reads captures."""
    return combine(
        click.option(
            "--format",
            "form",
            type=click.Choice(formats, case_sensitive=False),
            default="text",
            show_default=True,
            help="How to show it.",
        ),
        click.option("--json", "as_json", is_flag=True, help="The same as --format json."),
        click.option(
            "-o",
            "--output",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Write to this file, in place of standard output.",
        ),
        click.option(
            "--focus",
            type=Parsed("regex", _parse_pattern),
            help="Only the stacks with such a function or module.",
        ),
        click.option(
            "--ignore",
            type=Parsed("regex", _parse_pattern),
            help="Leave out the stacks with such a function or module.",
        ),
        click.option(
            "--debug-dir",
            "debug_dirs",
            type=click.Path(exists=True, file_okay=False, path_type=Path),
            multiple=True,
            help="Name the frames of stripped files from the debug files in this folder.",
        ),
        click.option("--debuginfod", is_flag=True, help="Or from the servers in $DEBUGINFOD_URLS."),
        suppress_option,
        view_options,
        check_option,
    )
