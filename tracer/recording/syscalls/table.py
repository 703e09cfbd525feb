"""The one table of system calls: each one's classes, arguments and result.

A line reads `names: arguments -> result`. The arguments are kinds from `arguments.KINDS`, where
`>` marks memory that the call writes. A `+` after the colon marks a call that gets work done
when it succeeds, and `++` one that does so when it returns more than 0. A line in brackets
gives the classes of those that follow.
"""

from dataclasses import dataclass

from tracer.recording.syscalls.arguments import KINDS, Argument

_TABLE = """
[file]
open: path OPEN creation_mode -> fd
creat: + path mode -> fd
stat lstat: path >stat
statfs: path address
access: path ACCESS
chdir chroot: path
getcwd: >path size
readlink: path >link size
mkdir chmod: + path mode
rmdir unlink: + path
rename link symlink: + path path
chown lchown: + path int int
truncate: + path long
mknod: + path file_mode hex
getxattr lgetxattr: path path hidden size
setxattr lsetxattr: + path path hidden size hex
listxattr llistxattr: path hidden size
mount: + path path path hex hidden
umount2: + path hex

[file desc]
openat: directory path OPEN creation_mode -> fd
openat2: directory path address size -> fd
newfstatat: directory path >stat AT
statx: directory path STATX hex >statx
faccessat: directory path ACCESS
faccessat2: directory path ACCESS ACCESS_AT
readlinkat: directory path >link size
mkdirat fchmodat: + directory path mode
mknodat: + directory path file_mode hex
unlinkat: + directory path AT
renameat: + directory path directory path
renameat2: + directory path directory path RENAME
linkat: + directory path directory path AT
symlinkat: + path directory path
fchownat: + directory path int int AT
utimensat: + directory path address AT
inotify_add_watch: fd path hex

[desc]
read: ++ fd >payload size
write: ++ fd payload size
pread64: ++ fd >payload size long
pwrite64: ++ fd payload size long
readv writev: ++ fd hidden int
preadv pwritev: ++ fd hidden int long
preadv2 pwritev2: ++ fd hidden int long
getdents getdents64: ++ fd address unsigned
sendfile: ++ fd fd offset size
splice copy_file_range: ++ fd offset fd offset size hex
close fchdir: fd
close_range: unsigned unsigned CLOSE_RANGE
dup: fd -> fd
dup2: fd fd -> fd
dup3: fd fd PIPE -> fd
pipe: >fds
pipe2: >fds PIPE
fcntl: fd FCNTL fcntl_argument -> fcntl
ioctl: + fd IOCTL address
lseek: fd long WHENCE
fstat: fd >stat
fstatfs: fd address
flock: fd FLOCK
fsync fdatasync syncfs: + fd
ftruncate: + fd long
fallocate: + fd hex long long
fadvise64: fd long long FADVISE
fchmod: + fd mode
fchown: + fd int int
fgetxattr: fd path hidden size
poll: pollfds unsigned int -> poll
ppoll: pollfds unsigned timespec sigset size -> poll
select: int fd_set fd_set fd_set timeval
pselect6: int fd_set fd_set fd_set timespec address
epoll_create: int -> fd
epoll_create1: EPOLL_CREATE -> fd
epoll_ctl: fd EPOLL_CONTROL fd epoll_event
epoll_wait: fd >epoll_events int int
epoll_pwait: fd >epoll_events int int sigset size
epoll_pwait2: fd >epoll_events int timespec sigset size
eventfd2: unsigned EVENTFD -> fd
timerfd_create: CLOCK TIMERFD -> fd
timerfd_settime: fd hex address address
inotify_init1: INOTIFY -> fd
memfd_create: path MEMFD -> fd
pidfd_open: int hex -> fd

[network]
socket: FAMILY SOCKET_TYPE protocol -> fd
socketpair: FAMILY SOCKET_TYPE protocol >fds
bind: fd sockaddr unsigned
connect: + fd sockaddr unsigned
listen: fd int
accept: + fd >sockaddr socklen -> fd
accept4: + fd >sockaddr socklen SOCKET_FLAGS -> fd
getsockname getpeername: fd >sockaddr socklen
sendto: ++ fd payload size MESSAGE sockaddr unsigned
recvfrom: ++ fd >payload size MESSAGE >sockaddr socklen
sendmsg recvmsg: ++ fd hidden MESSAGE
sendmmsg: ++ fd hidden unsigned MESSAGE
recvmmsg: ++ fd hidden unsigned MESSAGE timespec
shutdown: fd SHUTDOWN
setsockopt: fd SOCKET_LEVEL socket_option option unsigned
getsockopt: fd SOCKET_LEVEL socket_option >option socklen

[signal]
rt_sigaction: signal sigaction >sigaction size
rt_sigprocmask: MASK_CHANGE sigset >sigset size
rt_sigpending: >sigset size
rt_sigsuspend: sigset size
rt_sigtimedwait: ++ sigset >siginfo timespec size
rt_sigreturn pause:
sigaltstack: address address
signalfd4: fd sigset size SIGNALFD -> fd

[signal process]
kill tkill: int signal
tgkill: int int signal
rt_sigqueueinfo: int signal address
pidfd_send_signal: fd signal address hex

[process]
fork vfork: +
clone: + clone_flags address
clone3: + clone_args size
exit exit_group: int
wait4: ++ int >status WAIT address
waitid: ID_TYPE int >siginfo WAIT address

[process file]
execve: + path strings hidden
execveat: + directory path strings hidden AT

[memory]
brk: address -> address
munmap mlock munlock: address size
mprotect: address size PROTECTION
mremap: address size size REMAP new_address -> address
madvise: address size ADVICE
msync: + address size SYNC
mincore: address size address

[memory desc]
mmap: address size PROTECTION MAPPING fd hex -> address

[other]
getpid getppid gettid getuid geteuid getgid getegid getpgrp setsid sched_yield restart_syscall:
setuid setgid getpgid getsid setfsuid setfsgid: int
setpgid setreuid setregid: int int
setresuid setresgid: int int int
getresuid getresgid: >int >int >int
getgroups setgroups getrusage: int address
umask: mode -> mode
prlimit64: int RESOURCE rlimit >rlimit
getrlimit: RESOURCE >rlimit
setrlimit: RESOURCE rlimit
prctl: PRCTL hex hex hex hex
unshare: CLONE
setns: fd CLONE
futex: address FUTEX unsigned futex_timeout
set_tid_address uname sysinfo times time: address
gettimeofday: address address
set_robust_list: address size
sched_getaffinity sched_setaffinity: int unsigned address
nanosleep: timespec address
clock_nanosleep: CLOCK TIMER timespec address
clock_gettime clock_getres: CLOCK >timespec
alarm: unsigned
getrandom: ++ hidden size hex
"""


@dataclass(frozen=True)
class Prototype:
    """The kinds of one system call's arguments and result."""

    arguments: tuple[Argument, ...]
    result: str = ""
    classes: frozenset[str] = frozenset()
    # The least result that means work was done, or None if the call only asks or waits.
    progress_from: int | None = None


def _read_table() -> dict[str, Prototype]:
    prototypes, classes = {}, frozenset[str]()
    for line in filter(None, _TABLE.splitlines()):
        if line.startswith("["):
            classes = frozenset(line.strip("[]").split()) - {"other"}
            continue
        names, _, rest = line.partition(":")
        arguments, _, result = rest.partition("->")
        kinds = tuple(KINDS[word] for word in arguments.replace("+", "").split())
        progress_from = arguments.count("+") - 1 if "+" in arguments else None
        for name in names.split():
            prototypes[name] = Prototype(kinds, result.strip(), classes, progress_from)
    return prototypes


PROTOTYPES = _read_table()
# Of a call that is not in the table, nothing is known: not even that it makes no progress.
UNKNOWN = Prototype((KINDS["hex"],) * 6, progress_from=0)
CLASSES = sorted({name for prototype in PROTOTYPES.values() for name in prototype.classes})


def prototype_of(name: str) -> Prototype:
    return PROTOTYPES.get(name, UNKNOWN)
