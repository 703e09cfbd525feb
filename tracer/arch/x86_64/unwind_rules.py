"""From DWARF's description of an x86-64 frame to the one-word rule that the unwinder applies."""

import functools
import re

from tracer.abi import const, struct
from tracer.binary.cfi import UNDEFINED, Location, State
from tracer.binary.eh_frame import read_signed
from tracer.binary.go_table import Framing

_RBX, _RDI, _RBP, _RSP, _RETURN_ADDRESS = 3, 5, 6, 7, 16
UNWIND_COLUMNS = {_RBP: 0, _RBX: 1, _RETURN_ADDRESS: 2}
BLANK_STATE: State = (_RSP, 0, (None, None, None))

# glibc ends the unwind rows of clone and clone3 just before `syscall`, so that no debugger walks
# out of the new thread. In the parent, the last rule holds up to the `ret` after the two jumps.
UNCOVERED_SYSCALL = re.compile(rb"\x0f\x05\x48?\x85\xc0\x7c.\x74.\xc3", re.DOTALL)

_REGISTER_KINDS = {_RSP: const.RULE_SP, _RBP: const.RULE_FP, _RBX: const.RULE_BASE}
# rsp + 8 + ((rip & 15) >= N ? 8 : 0)
_PLT = re.compile(rb"\x77\x08\x80\x00\x3f\x1a([\x30-\x3f])\x2a\x33\x24\x22")
# *(rbp + N) or *(rsp + N), perhaps plus M: a realigned stack, and OpenSSL's assembly.
_LOADED = re.compile(rb"([\x76\x77])([\x80-\xff]{0,3}[\x00-\x7f])\x06(?:\x23([\x00-\x7f]))?")
_AT_RBP = b"\x76\x00"


@functools.lru_cache(maxsize=2**12)
def pack(kind: int, offset: int = 0, bp: int = 0, bx: int = 0, extra: int = 0) -> int:
    return int.from_bytes(bytes(struct.rule(offset, kind, bp, bx, extra)), "little")


NO_RULE = pack(const.RULE_NONE)
UNSUPPORTED = pack(const.RULE_UNSUPPORTED)
OUTERMOST = pack(const.RULE_OUTERMOST)
SIGNAL = pack(const.RULE_SIGNAL)


@functools.lru_cache(maxsize=2**16)
def rule_for(state: State) -> int:
    base, offset, (bp, bx, return_address) = state
    if return_address == UNDEFINED:
        return OUTERMOST
    if return_address == (_RDI,) and base == _RSP and offset == 0:
        return pack(const.RULE_RETURN_IN_LINK)

    kind, extra = None, 0
    if isinstance(base, int):
        kind = _REGISTER_KINDS.get(base)
    elif plt := _PLT.fullmatch(base):
        kind, offset, extra = const.RULE_PLT, 8, plt[1][0] - 0x30
    elif loaded := _LOADED.fullmatch(base):
        kind = const.RULE_AT_FP if loaded[1] == b"\x76" else const.RULE_AT_SP
        offset, extra = read_signed(loaded[2], 0)[0], (loaded[3] or b"\0")[0]
    if kind is None or return_address != -8 or abs(offset) >= 2**31:
        return UNSUPPORTED
    bp_slot = const.SLOT_AT_FP if bp == _AT_RBP and kind == const.RULE_AT_FP else _slot(bp)
    return pack(kind, offset, bp_slot, _slot(bx), extra)


def _slot(location: Location) -> int:
    if location is None:
        return int(const.SLOT_UNCHANGED)
    if isinstance(location, int) and -1024 <= location < 0 and location % 8 == 0:
        return location // 8
    return int(const.SLOT_LOST)


# These Go functions leave the goroutine's stack, and the frame pointer still leads back to it.
_COME_BACK = ("runtime.systemstack", "runtime.asmcgocall")
# These leave it for the scheduler, whose stack starts with them.
_LEAVE_FOR_GOOD = ("runtime.mcall", "runtime.morestack")
# A function that has a frame saves the frame pointer just below its return address.
_BP_SLOT = -2


def go_rule(function: Framing, depth: int) -> int:
    """Returns the rule of a Go function, where it has `depth` bytes below its return address."""
    if function.is_outermost or (function.switches_stacks and function.name() in _LEAVE_FOR_GOOD):
        return OUTERMOST
    if function.switches_stacks and function.name() in _COME_BACK:
        return pack(const.RULE_FP, 16, _BP_SLOT, const.SLOT_LOST)
    if function.switches_stacks or not 0 <= depth < 2**30:
        return UNSUPPORTED
    return pack(const.RULE_SP, depth + 8, _BP_SLOT if depth else 0, const.SLOT_LOST)
