"""The names of the flags and constants that system calls take, in the order that strace prints."""

from dataclasses import dataclass, field

from tracer.arch.cpu import O_DIRECT, O_DIRECTORY, O_LARGEFILE, O_NOFOLLOW


def _table(prefix: str, text: str) -> dict[int, str]:
    """Reads `NAME=value` words. A word with no value has the one after that of the word before."""
    names, value = {}, -1
    for word in text.split():
        name, _, number = word.partition("=")
        value = int(number, 0) if number else value + 1
        names[value] = prefix + name
    return names


def _bits(prefix: str, text: str) -> dict[int, str]:
    """The same, where the values are the positions of bits."""
    return {1 << position: name for position, name in _table(prefix, text).items()}


@dataclass(frozen=True)
class Names:
    """A choice in the bits of `mask`, and flags in the others."""

    choices: dict[int, str] = field(default_factory=dict)
    flags: dict[int, str] = field(default_factory=dict)
    mask: int = 0xFFFFFFFF

    def __call__(self, value: int) -> str:
        parts = []
        if self.choices and (choice := self.choices.get(value & self.mask)):
            parts.append(choice)
            value &= ~self.mask
        for bits, name in self.flags.items():
            if value & bits == bits:
                parts.append(name)
                value &= ~bits
        return "|".join([*parts, hex(value)] if value else parts) or "0"


_CLOEXEC_NONBLOCK = "CLOEXEC=19 NONBLOCK=11"

OPEN = Names(
    _table("O_", "RDONLY WRONLY RDWR"),
    _bits("O_", "CREAT=6 EXCL NOCTTY TRUNC APPEND NONBLOCK")
    | _table("O_", "SYNC=0x101000 DSYNC=0x1000")
    | _bits("O_", f"DIRECT={O_DIRECT} LARGEFILE={O_LARGEFILE} NOFOLLOW={O_NOFOLLOW}")
    | _bits("O_", "NOATIME=18 CLOEXEC PATH=21")
    | _table("O_", f"TMPFILE={1 << 22 | 1 << O_DIRECTORY} DIRECTORY={1 << O_DIRECTORY}")
    | _bits("", "FASYNC=13"),
    mask=3,
)
OPEN_CREATES = 0o100 | 0o20000000
PIPE = Names(flags=_bits("O_", f"NONBLOCK=11 DIRECT={O_DIRECT} CLOEXEC=19"))
AT = Names(
    flags=_bits("AT_", "SYMLINK_NOFOLLOW=8 REMOVEDIR SYMLINK_FOLLOW NO_AUTOMOUNT EMPTY_PATH")
)
ACCESS_AT = Names(flags=_bits("AT_", "SYMLINK_NOFOLLOW=8 EACCESS EMPTY_PATH=12"))
ACCESS = Names({0: "F_OK"}, _bits("", "R_OK=2 W_OK=1 X_OK=0"))
STATX = Names(
    _table("AT_STATX_", "SYNC_AS_STAT FORCE_SYNC=0x2000 DONT_SYNC=0x4000"), AT.flags, 0x6000
)
RENAME = Names(flags=_bits("RENAME_", "NOREPLACE EXCHANGE WHITEOUT"))
WHENCE = Names(_table("SEEK_", "SET CUR END DATA HOLE"))
FLOCK = Names(flags=_bits("LOCK_", "SH EX NB UN"))
FADVISE = Names(_table("POSIX_FADV_", "NORMAL RANDOM SEQUENTIAL WILLNEED DONTNEED NOREUSE"))
FILE_TYPE = _table("S_IF", "IFO=1 CHR DIR=4 BLK=6 REG=8 LNK=10 SOCK=12")
SPECIAL_MODES = _bits("S_IS", "UID=11 GID=10 VTX=9")
FCNTL = Names(
    _table(
        "F_",
        "DUPFD GETFD SETFD GETFL SETFL GETLK SETLK SETLKW SETOWN GETOWN OFD_GETLK=36 OFD_SETLK "
        "OFD_SETLKW SETLEASE=1024 GETLEASE NOTIFY DUPFD_CLOEXEC=1030 SETPIPE_SZ GETPIPE_SZ "
        "ADD_SEALS GET_SEALS",
    )
)
DESCRIPTOR_FLAGS = Names(flags={1: "FD_CLOEXEC"})
IOCTL = Names(
    _table(
        "",
        "TCGETS=0x5401 TCSETS TCSETSW TCSETSF TIOCSCTTY=0x540e TIOCGPGRP TIOCSPGRP "
        "TIOCGWINSZ=0x5413 "
        "TIOCSWINSZ FIONREAD=0x541b FIONBIO=0x5421 TIOCNOTTY FIONCLEX=0x5450 FIOCLEX FIOASYNC",
    )
)
POLL = Names(flags=_bits("POLL", "IN PRI OUT ERR HUP NVAL RDNORM RDBAND WRNORM WRBAND RDHUP=13"))
EPOLL = Names(flags=_bits("EPOLL", "IN PRI OUT ERR HUP RDHUP=13 EXCLUSIVE=28 WAKEUP ONESHOT ET"))
EPOLL_CONTROL = Names(_table("EPOLL_CTL_", "ADD=1 DEL MOD"))
EPOLL_CREATE = Names(flags=_bits("EPOLL_", "CLOEXEC=19"))
EVENTFD = Names(flags=_bits("EFD_", f"SEMAPHORE {_CLOEXEC_NONBLOCK}"))
TIMERFD = Names(flags=_bits("TFD_", _CLOEXEC_NONBLOCK))
SIGNALFD = Names(flags=_bits("SFD_", _CLOEXEC_NONBLOCK))
INOTIFY = Names(flags=_bits("IN_", "NONBLOCK=11 CLOEXEC=19"))
MEMFD = Names(flags=_bits("MFD_", "CLOEXEC ALLOW_SEALING HUGETLB"))
CLOSE_RANGE = Names(flags=_bits("CLOSE_RANGE_", "UNSHARE=1 CLOEXEC"))

FAMILY = Names(
    _table("AF_", "UNSPEC UNIX INET INET6=10 NETLINK=16 PACKET BLUETOOTH=31 ALG=38 VSOCK=40")
)
SOCKET_FLAGS = Names(flags=_bits("SOCK_", _CLOEXEC_NONBLOCK))
SOCKET_TYPE = Names(_table("SOCK_", "STREAM=1 DGRAM RAW RDM SEQPACKET"), SOCKET_FLAGS.flags, 15)
IP_PROTOCOL = Names(_table("IPPROTO_", "IP ICMP TCP=6 UDP=17 IPV6=41 ICMPV6=58 SCTP=132 RAW=255"))
NETLINK_PROTOCOL = Names(_table("NETLINK_", "ROUTE SOCK_DIAG=4 AUDIT=9 KOBJECT_UEVENT=15 GENERIC"))
MESSAGE = Names(
    flags=_bits(
        "MSG_",
        "OOB PEEK DONTROUTE CTRUNC TRUNC=5 DONTWAIT EOR WAITALL ERRQUEUE=13 NOSIGNAL MORE "
        "WAITFORONE CMSG_CLOEXEC=30",
    )
)
SHUTDOWN = Names(_table("SHUT_", "RD WR RDWR"))
SOCKET_LEVEL = Names(_table("SOL_", "IP SOCKET TCP=6 UDP=17 IPV6=41"))
SOCKET_OPTIONS = {
    1: _table(
        "SO_",
        "DEBUG=1 REUSEADDR TYPE ERROR DONTROUTE BROADCAST SNDBUF RCVBUF KEEPALIVE OOBINLINE "
        "LINGER=13 REUSEPORT=15 PASSCRED PEERCRED RCVTIMEO_OLD=20 SNDTIMEO_OLD PROTOCOL=38 DOMAIN",
    ),
    6: _table("TCP_", "NODELAY=1 MAXSEG CORK KEEPIDLE KEEPINTVL KEEPCNT INFO=11 USER_TIMEOUT=18"),
    41: _table("IPV6_", "V6ONLY=26"),
}

MASK_CHANGE = Names(_table("SIG_", "BLOCK UNBLOCK SETMASK"))
HANDLERS = _table("SIG_", "DFL IGN")
ACTION = Names(
    flags=_bits(
        "SA_",
        "RESTORER=26 ONSTACK RESTART INTERRUPT NODEFER RESETHAND SIGINFO=2 NOCLDSTOP=0 NOCLDWAIT",
    )
)
CLONE = Names(
    flags=_bits(
        "CLONE_",
        "VM=8 FS FILES SIGHAND PIDFD PTRACE VFORK PARENT THREAD NEWNS SYSVSEM SETTLS PARENT_SETTID "
        "CHILD_CLEARTID UNTRACED=23 CHILD_SETTID NEWCGROUP NEWUTS NEWIPC NEWUSER NEWPID NEWNET IO "
        "CLEAR_SIGHAND INTO_CGROUP",
    )
)
WAIT = Names(
    flags=_bits("", "WNOHANG WEXITED=2 WSTOPPED=1 WCONTINUED=3 WNOWAIT=24 __WCLONE=31 __WALL=30")
)
ID_TYPE = Names(_table("P_", "ALL PID PGID PIDFD"))
RESOURCE = Names(
    _table(
        "RLIMIT_",
        "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE "
        "RTPRIO",
    )
)
PRCTL = Names(
    _table(
        "PR_",
        "SET_PDEATHSIG=1 GET_PDEATHSIG GET_DUMPABLE SET_DUMPABLE SET_KEEPCAPS=8 SET_NAME=15 "
        "GET_NAME "
        "SET_SECCOMP=22 CAPBSET_READ CAPBSET_DROP SET_CHILD_SUBREAPER=36 SET_NO_NEW_PRIVS=38",
    )
)
FUTEX_COMMANDS = _table(
    "FUTEX_",
    "WAIT WAKE REQUEUE=3 CMP_REQUEUE WAKE_OP LOCK_PI UNLOCK_PI TRYLOCK_PI WAIT_BITSET WAKE_BITSET "
    "LOCK_PI2=13",
)
FUTEX = Names(
    FUTEX_COMMANDS | {value | 128: f"{name}_PRIVATE" for value, name in FUTEX_COMMANDS.items()},
    {256: "FUTEX_CLOCK_REALTIME"},
    255,
)
CLOCK = Names(
    _table(
        "CLOCK_",
        "REALTIME MONOTONIC PROCESS_CPUTIME_ID THREAD_CPUTIME_ID MONOTONIC_RAW REALTIME_COARSE "
        "MONOTONIC_COARSE BOOTTIME",
    )
)
TIMER = Names(flags={1: "TIMER_ABSTIME"})

PROTECTION = Names({0: "PROT_NONE"}, _bits("PROT_", "READ WRITE EXEC GROWSDOWN=24"))
MAPPING = Names(
    _table("MAP_", "SHARED=1 PRIVATE SHARED_VALIDATE"),
    _bits(
        "MAP_",
        "FIXED=4 ANONYMOUS 32BIT NORESERVE=14 POPULATE NONBLOCK GROWSDOWN=8 DENYWRITE=11 "
        "EXECUTABLE "
        "LOCKED STACK=17 HUGETLB SYNC FIXED_NOREPLACE",
    ),
    15,
)
REMAP = Names(flags=_bits("MREMAP_", "MAYMOVE FIXED DONTUNMAP"))
SYNC = Names(flags=_bits("MS_", "SYNC=2 ASYNC=0 INVALIDATE"))
ADVICE = Names(
    _table(
        "MADV_",
        "NORMAL RANDOM SEQUENTIAL WILLNEED DONTNEED FREE=8 REMOVE DONTFORK DOFORK MERGEABLE "
        "UNMERGEABLE HUGEPAGE NOHUGEPAGE DONTDUMP DODUMP WIPEONFORK KEEPONFORK COLD PAGEOUT",
    )
)
