"""The names of Linux's signals."""

_NAMES = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS", "RTMIN"),
)
_LAST_SIGNAL = 64


def signal_name(number: int) -> str:
    """Real-time signals are counted from the kernel's first, as strace does."""
    if 0 < number <= len(_NAMES):
        return f"SIG{_NAMES[number - 1]}"
    return f"SIGRT_{number - len(_NAMES)}" if 0 < number <= _LAST_SIGNAL else str(number)
