"""The allocation functions, and what each of their arguments means."""

from dataclasses import dataclass

from tracer.abi import const


@dataclass(frozen=True)
class Signature:
    """Positions of arguments. A function with no size only frees."""

    # The block that the call gives up.
    block: int | None = None
    size: int | None = None
    count: int | None = None
    # Where the call stores the new block, if it does not return it.
    result: int | None = None
    may_throw: bool = False
    # Then `size` is a string that it copies, and `count` the most that it takes of that.
    copies_string: bool = False
    # It frees a linked list, and `count` is the offset of the link.
    frees_chain: bool = False
    shape: int = const.SHAPE_HEAP

    @property
    def arguments(self) -> list[int]:
        return [at for at in (self.block, self.size, self.count, self.result) if at is not None]

    @property
    def is_heap(self) -> bool:
        return bool(self.shape == const.SHAPE_HEAP)

    @property
    def returns(self) -> bool:
        """Whether its result matters."""
        return self.size is not None


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


_FREE, _MALLOC, _CALLOC = Signature(block=0), Signature(size=0), Signature(count=0, size=1)
_REALLOC, _REALLOC_ARRAY = Signature(block=0, size=1), Signature(block=0, count=1, size=2)
_NEW = Signature(size=0, may_throw=True)

_STRDUP = Signature(size=0, copies_string=True)
_STRNDUP = Signature(size=0, count=1, copies_string=True)

STANDARD = {
    "malloc": _MALLOC,
    "calloc": _CALLOC,
    "realloc": _REALLOC,
    "reallocarray": _REALLOC_ARRAY,
    "posix_memalign": Signature(result=0, size=2),
    **_each("aligned_alloc memalign", Signature(size=1)),
    **_each("valloc pvalloc", _MALLOC),
    **_each("free cfree free_sized free_aligned_sized", _FREE),
}

_ALIGNED, _NOTHROW = "St11align_val_t", "RKSt9nothrow_t"
_OPERATOR_SUFFIXES = ("", _ALIGNED, _NOTHROW, _ALIGNED + _NOTHROW)
OPERATORS = {
    **{f"_Zn{form}m{suffix}": _NEW for form in "wa" for suffix in _OPERATOR_SUFFIXES},
    **{
        f"_Zd{form}Pv{suffix}": _FREE
        for form in "la"
        for suffix in (*_OPERATOR_SUFFIXES, "m", f"m{_ALIGNED}")
    },
}

# Most libraries build these on malloc, and need no probe on them.
DERIVED = OPERATORS | {"strdup": _STRDUP, "strndup": _STRNDUP, "reallocf": _REALLOC}

# These take the prefix that jemalloc was built with. Those that give the usable size are Redis's.
JEMALLOC = {
    **_each("mallocx malloc_with_usize", _MALLOC),
    "calloc_with_usize": _CALLOC,
    **_each("rallocx realloc_with_usize", _REALLOC),
    **_each("dallocx sdallocx free_with_usize", _FREE),
}

# Link-time optimisation puts jemalloc's quick paths into these, and splits off a part of zfree.
REDIS = {
    **{
        f"z{tries}{name}{usable}": how
        for name, how in (("malloc", _MALLOC), ("calloc", _MALLOC), ("realloc", _REALLOC))
        for tries in ("", "try")
        for usable in ("", "_usable")
    },
    "zcalloc_num": _CALLOC,
    **_each("zfree zfree.part.0 zfree_usable zfree_with_size", _FREE),
    **_each("valkey_malloc valkey_calloc", _MALLOC),
    "valkey_realloc": _REALLOC,
    **_each("valkey_free valkey_free.part.0", _FREE),
}

TBB = {
    **{f"scalable_{name}": how for name, how in STANDARD.items()},
    "scalable_aligned_malloc": _MALLOC,
    "scalable_aligned_realloc": _REALLOC,
    "scalable_aligned_free": _FREE,
}

TCMALLOC = {
    **{f"tc_{name}": signature for name, signature in STANDARD.items()},
    "tc_malloc_skip_new_handler": _MALLOC,
    **{
        f"tc_new{a}{b}{c}": _NEW
        for a in ("", "array")
        for b in ("", "_aligned")
        for c in ("", "_nothrow")
    },
    **{
        f"tc_delete{array}{form}": _FREE
        for array in ("", "array")
        for form in ("", "_sized", "_nothrow", "_aligned", "_sized_aligned", "_aligned_nothrow")
    },
}

# mi_heap_* is left out: mi_heap_destroy frees a whole heap, with no call for each block.
MIMALLOC = {
    **{f"mi_{name}": signature for name, signature in STANDARD.items()},
    **_each(
        "mi_zalloc mi_malloc_small mi_zalloc_small mi_malloc_aligned mi_zalloc_aligned", _MALLOC
    ),
    **_each("mi_malloc_aligned_at mi_zalloc_aligned_at", _MALLOC),
    **_each("mi_mallocn mi_calloc_aligned mi_calloc_aligned_at", _CALLOC),
    **_each("mi_rezalloc mi_realloc_aligned mi_realloc_aligned_at mi_rezalloc_aligned", _REALLOC),
    **_each("mi_reallocn mi_recalloc mi_recalloc_aligned", _REALLOC_ARRAY),
    **_each("mi_free_size mi_free_aligned mi_free_size_aligned mi_ufree", _FREE),
    **{f"mi_free_small{a}{b}": _FREE for a in ("", "_local") for b in ("", "_nonnull")},
    **_each("mi_umalloc mi_umalloc_small mi_uzalloc_small", _MALLOC),
    **_each("mi_umalloc_aligned mi_uzalloc_aligned", _MALLOC),
    "mi_ucalloc": _CALLOC,
    **_each("mi_urealloc mi_reallocf", _REALLOC),
    **_each(
        "mi_aligned_recalloc mi_aligned_offset_recalloc mi_recalloc_aligned_at", _REALLOC_ARRAY
    ),
    "mi_rezalloc_aligned_at": _REALLOC,
    "mi_strdup": _STRDUP,
    "mi_strndup": _STRNDUP,
    "mi_new_realloc": Signature(block=0, size=1, may_throw=True),
    "mi_new_reallocn": Signature(block=0, count=1, size=2, may_throw=True),
    **_each("mi_new mi_new_nothrow mi_new_aligned mi_new_aligned_nothrow", _NEW),
    "mi_new_n": Signature(count=0, size=1, may_throw=True),
}

GLIB_SLICES = {
    "g_slice_alloc": _MALLOC,
    "g_slice_free1": Signature(block=1),
    "g_slice_free_chain_with_offset": Signature(block=1, count=2, frees_chain=True),
}

MAPPING = {
    "mmap": Signature(size=1, count=3, shape=const.SHAPE_MAP),
    "mremap": Signature(block=0, count=1, size=2, shape=const.SHAPE_REMAP),
    "munmap": Signature(block=0, size=1, shape=const.SHAPE_UNMAP),
}
