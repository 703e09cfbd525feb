"""C++ and Rust symbols, as their authors wrote them."""

import re

import pydemumble

# What GCC and LLVM append to a copy or a part of a function.
_CLONE = re.compile(r"(\.(cold|part|isra|constprop|lto_priv|localalias|llvm)(\.\d+)?)+$")
# It changes with each build of a crate.
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
# The demangler recurses, and a short name can expand exponentially.
_MAX_MANGLED_LENGTH = 1024


def demangle(symbol: str) -> str:
    name = _CLONE.sub("", symbol)
    if name.startswith(("_Z", "_R")) and name.isascii() and len(name) <= _MAX_MANGLED_LENGTH:
        return _RUST_HASH.sub("", pydemumble.demangle(name) or name)
    return name
