"""The table of system calls, and the decoding of their records."""

import random
import re

from harness import (
    output_of,
)

from tracer.abi import const, struct
from tracer.arch.x86_64.call_numbers import CALL_NAMES, SYSTEM_CALLS
from tracer.recording.syscalls.notation import body_text
from tracer.recording.syscalls.record import CallEvent
from tracer.recording.syscalls.table import PROTOTYPES


def test_call_numbers_equal_the_headers():
    macros = output_of("gcc", "-E", "-dM", "-include", "sys/syscall.h", "-xc", "/dev/null").stdout
    known = {int(number): name for name, number in re.findall(r"__NR_(\w+) (\d+)", macros)}
    assert {number: CALL_NAMES.get(number) for number in known} == known
    assert set(PROTOTYPES) <= set(SYSTEM_CALLS)


def test_any_record_decodes_to_one_printable_line():
    generator = random.Random(5)
    for _ in range(20_000):
        data = b""
        for _ in range(generator.randrange(6)):
            content = generator.randbytes(generator.choice((0, 1, 3, 4, 8, 16, 56, 130)))
            data += bytes(struct.item(generator.randrange(9), generator.randrange(5), len(content)))
            data += content
        call = struct.call(number=generator.choice(list(CALL_NAMES)), state=const.CALL_RETURNED)
        call.arguments[:] = [generator.getrandbits(generator.choice((3, 32, 64))) for _ in range(6)]
        call.result = generator.randrange(-600, 600)
        text = body_text(CallEvent(bytes(call)[: struct.call.data.offset] + data).body)
        assert text.isprintable()
        assert text.startswith(f"{CALL_NAMES[call.number]}(")
