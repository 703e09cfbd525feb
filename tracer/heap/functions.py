"""The allocation functions, and what each of their arguments means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    """Positions of arguments. A function with no size only frees."""

    # The block that the call gives up.
    block: int | None = None
    size: int | None = None
    count: int | None = None
    # Where the call stores the new block, if it does not return it.
    result: int | None = None

    @property
    def arguments(self) -> list[int]:
        return [at for at in (self.block, self.size, self.count, self.result) if at is not None]

    @property
    def allocates(self) -> bool:
        return self.size is not None


FREE = Signature(block=0)

STANDARD = {
    "malloc": Signature(size=0),
    "calloc": Signature(count=0, size=1),
    "realloc": Signature(block=0, size=1),
    "reallocarray": Signature(block=0, count=1, size=2),
    "posix_memalign": Signature(result=0, size=2),
    "aligned_alloc": Signature(size=1),
    "memalign": Signature(size=1),
    "valloc": Signature(size=0),
    "pvalloc": Signature(size=0),
    "free": FREE,
}
