"""Sizes and durations."""

import random

import pytest

from tracer.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("64k", 65536), ("1.5MiB", 1572864), ("1.5mib", 1572864), ("2 GB", 2**31)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 30), (".5S", 0.5), ("5m", 300), ("18h", 64800)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "nan", "inf", "1e3", "k", "1.2.3", "5x", "9" * 400])
def test_nonsense_is_refused_with_an_example(parse, text):
    with pytest.raises(ValueError, match="Write it like"):
        parse(text)


def test_a_printed_size_reads_back():
    generator = random.Random(3)
    for _ in range(2000):
        size = generator.getrandbits(generator.randrange(1, 48))
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)
