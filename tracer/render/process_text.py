"""Sentences about a fault and a fork, which the reports of crashes and of spins share."""

from tracer.capture.blame import fork_handler_index
from tracer.capture.children import Birth, Fault
from tracer.capture.stacks import Stack
from tracer.render.stack_text import stack_lines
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
    if fault.access:
        cause = f"{fault.access} {fault.address:#x} ({fault.place})"
        if fault.place == "stack guard":
            cause += ": the stack overflowed"
    elif fault.sender:
        who = f"{fault.sender.name} ({fault.sender.pid or 'outside this PID namespace'})"
        cause = f"sent by {who}, uid {fault.sender.uid}"
    elif fault.code in ("SI_USER", "SI_TKILL", "SI_QUEUE"):
        cause = "raised by the process itself"
    else:
        cause = f"from {_CAUSES.get(fault.code) or _CAUSES.get(fault.signal, 'the kernel')}"
    return f"{fault.signal} ({fault.code}) {cause}"


def marked_stack(stack: Stack, marks: dict[int, str] | None = None) -> list[str]:
    handler = fork_handler_index(stack)
    return stack_lines(
        stack, "    ", (marks or {}) | ({} if handler is None else {handler: "fork handler"})
    )


def fork_section(birth: Birth) -> list[str]:
    if not birth.fork_stack or birth.parent_threads is None:
        return []
    others = birth.parent_threads - 1
    threads = counted(others, "other thread") if others else "no other threads"
    return [f"  Forked here, by a parent with {threads}", *stack_lines(birth.fork_stack, "    ")]
