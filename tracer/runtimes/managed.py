"""Tells whether a process has a language runtime whose heap memtrace cannot look into."""

import re
from collections.abc import Sequence

from tracer.capture.model.account import ManagedHeap, RuntimeKind
from tracer.process.image.image import LoadedObject

# A library is known by its name. A runtime that is linked into a program exports these symbols.
_SIGNS = {
    RuntimeKind.JVM: (r"libjvm\.so", "JNI_CreateJavaVM"),
    RuntimeKind.DOTNET: (r"libcoreclr\.so", "coreclr_initialize"),
    RuntimeKind.V8: (r"lib(node|v8)\.so.*", "_ZN2v87Isolate7DisposeEv"),
    RuntimeKind.PYTHON: (r"libpython3.*", "Py_Initialize"),
    RuntimeKind.RUBY: (r"libruby.*", "ruby_init"),
}


def find_managed_heap(objects: Sequence[LoadedObject]) -> ManagedHeap | None:
    for kind, (library, symbol) in _SIGNS.items():
        for each in objects:
            if re.fullmatch(library, each.mapping.name):
                return ManagedHeap(kind, each.mapping.name)
        if objects and objects[0].elf.exports.find(symbol):
            return ManagedHeap(kind, objects[0].mapping.name)
    return None
