"""A function's name without the parts that vary."""

import re

_BRACKETS = re.compile(r"(?<!operator)(?<!operator<)<[^<>]*>|(?<!\.)\([^()]*\)|\[abi:\w+]")
_QUALIFIERS = re.compile(r"( const| volatile| &&?)+$")


def plain_name(function: str) -> str:
    """Returns the name with no return type, template arguments or parameters, as an inlined
    function has it.
    """
    name, replaced = function.replace("(anonymous namespace)::", ""), 1
    while replaced:
        name, replaced = _BRACKETS.subn("", name)
    name = _QUALIFIERS.sub("", name)
    return name if "operator" in name else name.rpartition(" ")[2]
