"""The structures of Linux's user interface that memtrace passes or reads, by their C names.

Most end after the last member that is used. A member whose name starts with _ stands for several.
"""

from ctypes import c_char, c_int16, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64

from tracer.structures import structure

# The members of union bpf_attr. The kernel takes whatever follows as zero.
MapCreate = structure(
    "bpf_attr",
    map_type=c_uint32,
    key_size=c_uint32,
    value_size=c_uint32,
    max_entries=c_uint32,
    map_flags=c_uint32,
    inner_map_fd=c_uint32,
    numa_node=c_uint32,
    map_name=c_char * 16,
)
MapElement = structure("bpf_attr", map_fd=c_uint32, key=c_uint64, value=c_uint64)
MapBatch = structure(
    "bpf_attr.batch",
    in_batch=c_uint64,
    out_batch=c_uint64,
    keys=c_uint64,
    values=c_uint64,
    count=c_uint32,
    map_fd=c_uint32,
    elem_flags=c_uint64,
    flags=c_uint64,
)
ProgramLoad = structure(
    "bpf_attr",
    prog_type=c_uint32,
    insn_cnt=c_uint32,
    insns=c_uint64,
    license=c_uint64,
    log_level=c_uint32,
    log_size=c_uint32,
    log_buf=c_uint64,
    kern_version=c_uint32,
    prog_flags=c_uint32,
    prog_name=c_char * 16,
    prog_ifindex=c_uint32,
    expected_attach_type=c_uint32,
)
ProgramRun = structure(
    "bpf_attr.test",
    prog_fd=c_uint32,
    retval=c_uint32,
    _packets=c_uint64 * 4,
    ctx_size_in=c_uint32,
    ctx_size_out=c_uint32,
    ctx_in=c_uint64,
)
InfoRequest = structure("bpf_attr.info", bpf_fd=c_uint32, info_len=c_uint32, info=c_uint64)
RawTracepoint = structure("bpf_attr.raw_tracepoint", name=c_uint64, prog_fd=c_uint32)
_LINK = {"prog_fd": c_uint32, "target_fd": c_uint32, "attach_type": c_uint32, "flags": c_uint32}
PerfEventLink = structure(
    "bpf_attr.link_create", **_LINK, perf_event=structure("perf_event", bpf_cookie=c_uint64)
)
UprobeMulti = structure(
    "uprobe_multi",
    path=c_uint64,
    offsets=c_uint64,
    ref_ctr_offsets=c_uint64,
    cookies=c_uint64,
    cnt=c_uint32,
    flags=c_uint32,
    pid=c_int32,
)
UprobeMultiLink = structure("bpf_attr.link_create", **_LINK, uprobe_multi=UprobeMulti)

ProgramInfo = structure("bpf_prog_info", _earlier=c_uint64 * 26, recursion_misses=c_uint64)
Instruction = structure("bpf_insn", code=c_uint8, _registers=c_uint8, off=c_int16, imm=c_int32)
BtfHeader = structure(
    "btf_header",
    magic=c_uint16,
    version=c_uint8,
    flags=c_uint8,
    hdr_len=c_uint32,
    type_off=c_uint32,
    type_len=c_uint32,
    str_off=c_uint32,
    str_len=c_uint32,
)
PerfEventAttributes = structure(
    "perf_event_attr",
    type=c_uint32,
    size=c_uint32,
    config=c_uint64,
    sample_period=c_uint64,
    _sampling=c_uint64 * 4,
    uprobe_path=c_uint64,
    probe_offset=c_uint64,
)

PidfdInfo = structure(
    "pidfd_info", mask=c_uint64, cgroupid=c_uint64, _ids=c_uint32 * 11, exit_code=c_int32
)
PageScan = structure(
    "pm_scan_arg",
    size=c_uint64,
    flags=c_uint64,
    start=c_uint64,
    end=c_uint64,
    walk_end=c_uint64,
    vec=c_uint64,
    vec_len=c_uint64,
    max_pages=c_uint64,
    category_inverted=c_uint64,
    category_mask=c_uint64,
    category_anyof_mask=c_uint64,
    return_mask=c_uint64,
)

# The arguments of system calls. Those that differ between processors are in `arch`.
Timespec = structure("timespec", tv_sec=c_int64, tv_nsec=c_int64)
IoVector = structure("iovec", iov_base=c_uint64, iov_len=c_uint64)
MessageHeader = structure(
    "msghdr",
    msg_name=c_uint64,
    msg_namelen=c_uint32,
    msg_iov=c_uint64,
    msg_iovlen=c_uint64,
    msg_control=c_uint64,
    msg_controllen=c_uint64,
    msg_flags=c_int32,
)
BatchedMessage = structure("mmsghdr", msg_hdr=MessageHeader, msg_len=c_uint32)
PollRequest = structure("pollfd", fd=c_int32, events=c_uint16, revents=c_uint16)
ResourceLimit = structure("rlimit", rlim_cur=c_uint64, rlim_max=c_uint64)
CloneArguments = structure(
    "clone_args",
    flags=c_uint64,
    pidfd=c_uint64,
    child_tid=c_uint64,
    parent_tid=c_uint64,
    exit_signal=c_uint64,
)
ExtendedStatus = structure(
    "statx",
    stx_mask=c_uint32,
    stx_blksize=c_uint32,
    stx_attributes=c_uint64,
    stx_nlink=c_uint32,
    stx_uid=c_uint32,
    stx_gid=c_uint32,
    stx_mode=c_uint16,
    stx_ino=c_uint64,
    stx_size=c_uint64,
)
InternetAddress = structure(
    "sockaddr_in", sin_family=c_uint16, sin_port=c_uint16, sin_addr=c_uint8 * 4
)
Internet6Address = structure(
    "sockaddr_in6",
    sin6_family=c_uint16,
    sin6_port=c_uint16,
    sin6_flowinfo=c_uint32,
    sin6_addr=c_uint8 * 16,
)
NetlinkAddress = structure(
    "sockaddr_nl", nl_family=c_uint16, nl_pad=c_uint16, nl_pid=c_int32, nl_groups=c_uint32
)
# The kernel's own, whose order is not the C library's.
SignalAction = structure(
    "k_sigaction", sa_handler=c_uint64, sa_flags=c_uint64, sa_restorer=c_uint64, sa_mask=c_uint64
)

# Two readings of a siginfo_t: for a signal from a process, and for a fault.
SIGNAL_INFO_BYTES = 128
_SIGNAL = {"si_signo": c_int32, "si_errno": c_int32, "si_code": c_int32, "_padding": c_int32}
SignalInfo = structure("siginfo_t", **_SIGNAL, si_pid=c_int32, si_uid=c_uint32, si_status=c_int32)
FaultInfo = structure("siginfo_t", **_SIGNAL, si_addr=c_uint64)

# The question about all local sockets, and the start of each answer.
NetlinkHeader = structure(
    "nlmsghdr",
    nlmsg_len=c_uint32,
    nlmsg_type=c_uint16,
    nlmsg_flags=c_uint16,
    nlmsg_seq=c_uint32,
    nlmsg_pid=c_uint32,
)
NetlinkAttribute = structure("nlattr", nla_len=c_uint16, nla_type=c_uint16)
UnixRequest = structure(
    "unix_diag_req",
    sdiag_family=c_uint8,
    udiag_states=c_uint32,
    udiag_ino=c_uint32,
    udiag_show=c_uint32,
    udiag_cookie=c_uint32 * 2,
)
UnixAnswer = structure(
    "unix_diag_msg",
    udiag_family=c_uint8,
    udiag_type=c_uint8,
    udiag_state=c_uint8,
    udiag_ino=c_uint32,
    udiag_cookie=c_uint32 * 2,
)
UnixQueues = structure("unix_diag_rqlen", udiag_rqueue=c_uint32, udiag_wqueue=c_uint32)

# A core file.
ElfHeader = structure(
    "Elf64_Ehdr",
    e_ident=c_uint8 * 16,
    e_type=c_uint16,
    e_machine=c_uint16,
    e_version=c_uint32,
    e_entry=c_uint64,
    e_phoff=c_uint64,
    e_shoff=c_uint64,
    e_flags=c_uint32,
    e_ehsize=c_uint16,
    e_phentsize=c_uint16,
    e_phnum=c_uint16,
)
SegmentHeader = structure(
    "Elf64_Phdr",
    p_type=c_uint32,
    p_flags=c_uint32,
    p_offset=c_uint64,
    p_vaddr=c_uint64,
    p_paddr=c_uint64,
    p_filesz=c_uint64,
    p_memsz=c_uint64,
    p_align=c_uint64,
)
NoteHeader = structure("Elf64_Nhdr", n_namesz=c_uint32, n_descsz=c_uint32, n_type=c_uint32)
ThreadNote = structure(
    "elf_prstatus", _signals=c_uint64 * 4, pr_pid=c_int32, _ids=c_int32 * 3, _times=c_uint64 * 8
)
ProcessNote = structure(
    "elf_prpsinfo", _state=c_uint64 * 3, pr_pid=c_int32, _ids=c_int32 * 3, pr_fname=c_char * 16
)
