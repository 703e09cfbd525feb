"""The names of Linux's signals."""

_NAMES = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS", "RTMIN"),
)
_LAST_SIGNAL = 64
_SHARED_CODES = {
    0: "SI_USER",
    128: "SI_KERNEL",
    -1: "SI_QUEUE",
    -2: "SI_TIMER",
    -3: "SI_MESGQ",
    -4: "SI_ASYNCIO",
    -5: "SI_SIGIO",
    -6: "SI_TKILL",
}
# Each signal's own codes count from 1.
_OWN_CODES = {
    "SIGSEGV": ("SEGV", "MAPERR ACCERR BNDERR PKUERR"),
    "SIGBUS": ("BUS", "ADRALN ADRERR OBJERR MCEERR_AR MCEERR_AO"),
    "SIGILL": ("ILL", "ILLOPC ILLOPN ILLADR ILLTRP PRVOPC PRVREG COPROC BADSTK"),
    "SIGFPE": ("FPE", "INTDIV INTOVF FLTDIV FLTOVF FLTUND FLTRES FLTINV FLTSUB"),
    "SIGTRAP": ("TRAP", "BRKPT TRACE BRANCH HWBKPT"),
    "SIGSYS": ("SYS", "SECCOMP USER_DISPATCH"),
    "SIGCHLD": ("CLD", "EXITED KILLED DUMPED TRAPPED STOPPED CONTINUED"),
}


def signal_name(number: int) -> str:
    """Returns a signal's name.

    Real-time signals are counted from the kernel's first, as strace does.
    """
    if 0 < number <= len(_NAMES):
        return f"SIG{_NAMES[number - 1]}"
    return f"SIGRT_{number - len(_NAMES)}" if 0 < number <= _LAST_SIGNAL else str(number)


def signals_in(mask: int) -> list[str]:
    return [signal_name(bit + 1) for bit in range(_LAST_SIGNAL) if mask >> bit & 1]


def signal_code(signal: int, code: int) -> str:
    """The name of a siginfo's si_code."""
    prefix, names = _OWN_CODES.get(signal_name(signal), ("", ""))
    if 0 < code <= len(names.split()):
        return f"{prefix}_{names.split()[code - 1]}"
    return _SHARED_CODES.get(code, str(code))
