"""The tree of a flame graph, with the branches too thin to see merged."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

# A path of names from the outermost call inward, its width, and two amounts that colour it.
Path = tuple[Sequence[str], float, float, float]

_THINNEST_SHARE = 1 / 2000
_MAX_DEPTH = 400
_MAX_NODES = 30_000


def flame_tree(paths: list[Path]) -> dict[str, Any]:
    root = _node("all", paths)
    thinnest = root["value"] * _THINNEST_SHARE
    pending = [(root, paths, 0)]
    for node, members, depth in pending:
        groups = defaultdict(list)
        for path in members:
            if len(path[0]) > depth:
                groups[path[0][depth]].append(path)
        thin: list[Path] = []
        for name, group in groups.items():
            child = _node(name, group)
            if child["value"] > thinnest and depth < _MAX_DEPTH and len(pending) < _MAX_NODES:
                node["children"].append(child)
                pending.append((child, group, depth + 1))
            else:
                thin += group
        if thin:
            node["children"].append(_node(f"[{len(thin):,} smaller]", thin))
    return root


def _node(name: str, paths: list[Path]) -> dict[str, Any]:
    value, first, second = (sum(map(itemgetter(column), paths)) for column in (1, 2, 3))
    return {"name": name, "value": value, "amounts": [first, second], "children": []}
