"""pprof's table of functions, and the folded stacks that flamegraph.pl and speedscope read."""

from collections import Counter
from itertools import chain, repeat

import numpy as np

from tracer.capture.model.stacks import Frame
from tracer.render.profile import Labels, Profile
from tracer.render.text import document, table
from tracer.units import counted, format_size


def top_table(profile: Profile, rows: int) -> str:
    labels = Labels()
    flat: Counter[str] = Counter()
    functions = []
    for stack in profile.stacks:
        names = labels.of(stack.frames)
        flat[names[0]] += stack.weight
        # A recursive function counts once.
        functions.append(set(names))
    numbers = {name: index for index, name in enumerate(set(labels.values()))}
    sums = np.zeros(len(numbers), np.int64)
    weights = chain.from_iterable(
        map(repeat, (s.weight for s in profile.stacks), map(len, functions), strict=True)
    )
    members = map(numbers.__getitem__, chain.from_iterable(functions))
    np.add.at(sums, np.fromiter(members, np.int64), np.fromiter(weights, np.int64))
    cumulative = dict(zip(numbers, sums.tolist(), strict=True))

    total, running = sum(flat.values()), 0
    size = format_size if profile.unit == "bytes" else "{:,}".format
    lines = [("flat", "flat%", "sum%", "cum", "cum%", "")]
    for name in sorted(cumulative, key=lambda name: (-flat[name], -cumulative[name], name))[:rows]:
        running += flat[name]
        shares = [f"{part / (total or 1):.2%}" for part in (flat[name], running, cumulative[name])]
        lines.append(
            (size(flat[name]), shares[0], shares[1], size(cumulative[name]), shares[2], name)
        )
    whole = size(total) + ("" if profile.unit == "bytes" else f" {profile.unit}")
    heading = (
        f"Showing {len(lines) - 1:,} of {counted(len(cumulative), 'function')}, of {whole} in all"
    )
    return document([[heading, *table(lines, ">>>>><")]])


class _FoldedLabels(Labels):
    def label(self, frame: Frame) -> str:
        return super().label(frame).replace(";", ":")


def folded_stacks(profile: Profile) -> str:
    labels = _FoldedLabels()
    weights: Counter[str] = Counter()
    for stack in profile.stacks:
        weights[";".join(labels.of(stack.frames[::-1]))] += stack.weight
    return "".join(f"{path} {weight}\n" for path, weight in weights.items() if weight)
