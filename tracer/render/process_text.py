"""Sentences about a fault and a fork, which the reports of crashes and of spins share."""

from tracer.analysis.blame import fork_handler_index
from tracer.capture.model.children import Ancestry, Fault, FaultPlace
from tracer.capture.model.stacks import Stack
from tracer.render.sections import Section, TitledStack
from tracer.render.words import FAULT_PLACES
from tracer.units import counted

_CAUSES = {
    "SIGFPE": "an arithmetic error",
    "FPE_INTDIV": "an integer division by zero",
    "SIGILL": "an illegal instruction",
    "SIGTRAP": "a breakpoint instruction",
    "SIGSYS": "a system call that its seccomp filter forbids",
    "SIGSEGV": "a general protection fault, as from a wild or misaligned pointer",
    "SIGBUS": "a bus error",
}


def describe_fault(fault: Fault) -> str:
    if fault.access and fault.place:
        cause = f"{fault.access} {fault.address:#x} ({FAULT_PLACES[fault.place]})"
        if fault.place == FaultPlace.STACK_GUARD:
            cause += ": the stack overflowed"
    elif fault.sender:
        who = f"{fault.sender.name} ({fault.sender.pid or 'outside this PID namespace'})"
        cause = f"sent by {who}, uid {fault.sender.uid}"
    elif fault.code in ("SI_USER", "SI_TKILL", "SI_QUEUE"):
        cause = "raised by the process itself"
    else:
        cause = f"from {_CAUSES.get(fault.code) or _CAUSES.get(fault.signal, 'the kernel')}"
    return f"{fault.signal} ({fault.code}) {cause}"


def marked_stack(title: str, stack: Stack, marks: dict[int, str] | None = None) -> TitledStack:
    handler = fork_handler_index(stack)
    return TitledStack(
        title, stack, (marks or {}) | ({} if handler is None else {handler: "fork handler"})
    )


def fork_section(ancestry: Ancestry) -> list[Section]:
    if not ancestry.fork_stack or ancestry.parent_threads is None:
        return []
    others = ancestry.parent_threads - 1
    threads = counted(others, "other thread") if others else "no other threads"
    return [TitledStack(f"Forked here, by a parent with {threads}", ancestry.fork_stack)]
