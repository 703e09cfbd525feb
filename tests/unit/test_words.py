"""What a capture stores as enums is told in words."""

import pytest

from tracer.capture.model.caveats import Caveat, CaveatKind
from tracer.capture.model.processes import Ending, ProcessInfo
from tracer.recording.notes import Notes
from tracer.render.caveat_words import describe_caveat
from tracer.render.words import describe_ending


def test_an_ending_is_told_in_words():
    victim = Ending.of(9, is_oom_victim=True)
    assert describe_ending(victim) == "was killed by SIGKILL from the OOM killer"
    assert describe_ending(Ending.of(0x8B)) == "was killed by SIGSEGV"
    assert describe_ending(Ending.of(7 << 8)) == "exited with status 7"


def test_notes_are_bounded():
    notes = Notes()
    for number in range(2000):
        notes.add(Caveat(CaveatKind.NOT_ELF, name=str(number % 1000)))
    *kept, rest = notes
    assert len(kept) == 20
    assert describe_caveat(rest).startswith("1,960 ")


@pytest.mark.parametrize("kind", CaveatKind)
def test_each_caveat_has_words(kind):
    assert describe_caveat(Caveat(kind, ProcessInfo(7, "daemon"), "libjob.so", (2, 3))).strip()
