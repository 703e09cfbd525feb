"""The host processor's machine code: unwinding it, probing it, and running some in a target."""

from tracer.arch.x86_64.exit_sites import ExitSite, exit_site
from tracer.arch.x86_64.flow import ExitPath, Flow
from tracer.arch.x86_64.operands import shifts_in, words_used_by
from tracer.arch.x86_64.probe_sites import ProbeSite, choose_sites
from tracer.arch.x86_64.slot_uses import call_through, slot_uses
from tracer.arch.x86_64.target_code import (
    CALLED_SITE,
    FREED_SITE,
    RETURNED_SITE,
    Code,
    load_code,
    stub_that_resumes,
)
from tracer.arch.x86_64.unwind_rules import (
    BLANK_STATE,
    NO_RULE,
    OUTERMOST,
    SIGNAL,
    UNCOVERED_SYSCALL,
    UNSUPPORTED,
    UNWIND_COLUMNS,
    go_rule,
    rule_for,
)

__all__ = [
    "BLANK_STATE",
    "CALLED_SITE",
    "FREED_SITE",
    "NO_RULE",
    "OUTERMOST",
    "RETURNED_SITE",
    "SIGNAL",
    "UNCOVERED_SYSCALL",
    "UNSUPPORTED",
    "UNWIND_COLUMNS",
    "Code",
    "ExitPath",
    "ExitSite",
    "Flow",
    "ProbeSite",
    "call_through",
    "choose_sites",
    "exit_site",
    "go_rule",
    "load_code",
    "rule_for",
    "shifts_in",
    "slot_uses",
    "stub_that_resumes",
    "words_used_by",
]
