"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re

from harness import ROOT

SOURCES = sorted((ROOT / "tracer").rglob("*.py"))
REGISTER = re.compile(r"\b(r[abcd]x|r[sd]i|r[bs]p|rip|orig_rax|fs_base|r(8|9|1[0-5]))\b")


def attributes_set_in(node):
    return {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute)
        and isinstance(each.ctx, ast.Store)
        and ast.unparse(each.value) == "self"
    }


def test_no_attribute_is_born_outside_init():
    classes = [
        node
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and "ctypes.Structure" not in map(ast.unparse, node.bases)
    ]
    by_name = {each.name: each for each in classes}

    def declared(node):
        fields = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
        for each in node.body:
            if getattr(each, "name", None) == "__init__":
                fields |= attributes_set_in(each)
        bases = (by_name[name] for name in map(ast.unparse, node.bases) if name in by_name)
        return fields.union(*map(declared, bases))

    late = {each.name: attributes_set_in(each) - declared(each) for each in classes}
    assert {name: attributes for name, attributes in late.items() if attributes} == {}


def test_only_arch_names_a_register():
    paths = [*SOURCES, *(ROOT / "bpf").rglob("*.[ch]")]
    outside = (each.relative_to(ROOT) for each in paths if "arch" not in each.parts[-4:])
    assert [each for each in outside if REGISTER.search((ROOT / each).read_text())] == []
