"""The constants and structures of Linux, glibc and ELF that differ between processors."""

from ctypes import c_int64, c_uint32, c_uint64

from tracer.structures import packed, structure

MACHINE, MACHINE_NAME = "x86_64", "x86-64"
ELF_MACHINE, ELF_MACHINE_NUMBER = "EM_X86_64", 62
R_ABSOLUTE, R_GLOB_DAT, R_JUMP_SLOT, R_RELATIVE, R_IRELATIVE = 1, 6, 7, 8, 37
VALGRIND_PLATFORM = "amd64-linux"

# Two functions that return 1. The kernel emulates `push`, and single-steps `mov`.
STEPPED_FUNCTION = b"\xb8\x01\x00\x00\x00\xc3"
EMULATED_FUNCTION = b"\x50\x58" + STEPPED_FUNCTION

# A process's addresses have this many bits. A program may keep a tag in those above.
ADDRESS_BITS = 47
KERNEL_DATA_ADDRESSES = range(2**64 - 2**56, 2**64 - 2**31)
# The direct map, and the array of struct page that describes it, start at multiples of this.
DIRECT_MAP_ALIGNMENT = 2**30
# The kernel's variables that `empty_bits_at` in arch.h takes, in its order.
PAGE_TABLE_SYMBOLS = ("page_offset_base", "pgdir_shift", "physical_mask")

# A function may keep values this far below its stack pointer.
RED_ZONE = 128
# In a ucontext_t: how many words lie between the saved stack pointer and `fpregs`.
FLOATING_POINT_AFTER_SP = 8
# The words of a thread's control block that point at the block itself.
SELF_POINTER_WORDS = (0, 2)

# The positions of these bits in the flags of open.
O_DIRECT, O_LARGEFILE, O_DIRECTORY, O_NOFOLLOW = 14, 15, 16, 17
# The start of a struct stat.
FileStatus = structure(
    "stat",
    st_dev=c_uint64,
    st_ino=c_uint64,
    st_nlink=c_uint64,
    st_mode=c_uint32,
    st_uid=c_uint32,
    st_gid=c_uint32,
    st_rdev=c_uint64,
    st_size=c_int64,
)
EpollEvent = packed(structure("epoll_event", events=c_uint32, data=c_uint64))
