"""Stacks are compared by their functions, and the changes add up."""

import random

import pytest

from tracer.analysis.diff import compare
from tracer.analysis.function_names import plain_name
from tracer.capture.model.heap import HeapCapture, Holder
from tracer.capture.model.run import Host, Run
from tracer.capture.model.stacks import Frame, Stack


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("void q::Box<std::pair<int, long>>::add<char>(char const*) const", "q::Box::add"),
        ("(anonymous namespace)::parse(int)", "parse"),
        ("Key::operator<(Key const&) const", "Key::operator<"),
        ("main.(*Task).DeepCopy", "main.(*Task).DeepCopy"),
    ],
)
def test_plain_names(function, name):
    assert plain_name(function) == name


def test_the_changes_add_up_to_the_total():
    generator = random.Random(13)

    def random_capture():
        names = generator.sample("abcdefg", 5)
        stacks = (
            Stack(tuple(Frame(n, "m", 0) for n in generator.choices(names, k=3))) for _ in range(20)
        )
        holders = tuple(Holder(1, stack, generator.randint(1, 999), 1) for stack in stacks)
        return HeapCapture(Run(0, 1, Host("", "", ""), ()), holders, ())

    for _ in range(300):
        diff = compare(random_capture(), random_capture())
        assert (
            sum(map(diff.amount, diff.changes))
            == sum(size for _, size in diff.by_caller())
            == diff.total
        )
