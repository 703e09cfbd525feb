"""What an io_uring holds for a process: its rings, its requests and the buffers given to it.

No one list has every request, and the lists change with each kernel. So the search follows any
pointer, knows a request by its pointer to the ring, and checks at the end that none is missing.
"""

import contextlib
import errno
from collections.abc import Iterator, Sequence

from tracer.arch.cpu import KERNEL_DATA_ADDRESSES
from tracer.kernel.memory import KernelMemory, field, find_offset, offset
from tracer.process.image.memory import PAGE

_CACHE_LINE = 64
_SQE_BYTES, _CQE_BYTES, _HAS_LARGE_SQES, _HAS_LARGE_CQES = 64, 16, 1 << 10, 1 << 11
_MAX_ENTRIES, _MAX_HASH_BITS = 2**16, 16
# As much of a request's extra data as has its first vectors.
_EXTRA_BYTES = 512
_SEARCHES = 4
# In an xarray, the low bits of a pointer to a node.
_IS_NODE, _NODE_SLOTS = 2, 64


def ring_contents(memory: KernelMemory, ring: int, tasks: Sequence[int]) -> Iterator[bytes]:
    """Takes a struct io_ring_ctx, and the threads that may use it."""
    requests: set[int] = set()
    for _ in range(_SEARCHES):
        content = memory.whole(ring, "io_ring_ctx")
        for address, request in _requests(memory, ring, _starts(memory, content, tasks)):
            requests.add(address)
            yield request
            with contextlib.suppress(OSError):
                yield memory.read(field(request, "io_kiocb.async_data"), _EXTRA_BYTES)
        # A request that has ended meanwhile has left its user data here.
        yield from _rings(memory, content)
        with contextlib.suppress(OSError):
            requests.update(_spare_requests(memory, content))
        if len(requests) >= _expected(memory, ring, content):
            yield from _provided_buffers(memory, content)
            return
    raise OSError(errno.ENOENT, "some requests were not found")


def _expected(memory: KernelMemory, address: int, ring: bytes) -> int:
    """Returns how many requests a ring should have in flight.

    Without a count of its own, a request with many results makes this too low.
    """
    if find_offset("io_ring_ctx.nr_req_allocated"):
        return field(ring, "io_ring_ctx.nr_req_allocated", 4)
    taken, ended = (field(ring, f"io_ring_ctx.cached_{n}", 4) for n in ("sq_head", "cq_tail"))
    ended += len(list(memory.links(address + offset("io_ring_ctx.cq_overflow_list"))))
    return (taken - ended + 2**31) % 2**32 - 2**31


def _spare_requests(memory: KernelMemory, ring: bytes) -> Iterator[int]:
    """A ring that counts its requests counts these too."""
    link = field(ring[offset("io_ring_ctx.submit_state") :], "io_submit_state.free_list")
    for _ in range(field(ring, "io_ring_ctx.nr_req_allocated", 4)):
        if link:
            yield link - offset("io_kiocb.comp_list")
            (link,) = memory.words(link, 1)


def _rings(memory: KernelMemory, ring: bytes) -> Iterator[bytes]:
    flags = field(ring, "io_ring_ctx.flags", 4)
    submissions, completions = (
        min(_MAX_ENTRIES, field(ring, f"io_ring_ctx.{name}_entries", 4)) for name in ("sq", "cq")
    )
    size = completions * _CQE_BYTES << bool(flags & _HAS_LARGE_CQES)
    yield memory.read(field(ring, "io_ring_ctx.rings") + offset("io_rings.cqes"), size)
    size = submissions * _SQE_BYTES << bool(flags & _HAS_LARGE_SQES)
    yield memory.read(field(ring, "io_ring_ctx.sq_sqes"), size)


def _starts(memory: KernelMemory, ring: bytes, tasks: Sequence[int]) -> list[bytes]:
    """The structures that have lists of requests."""
    found = [ring]
    if table := find_offset("io_ring_ctx.cancel_table"):
        buckets = field(ring[table:], "io_hash_table.hbs")
        bits, size = field(ring[table:], "io_hash_table.hash_bits", 4), offset("io_hash_bucket")
    else:
        buckets = field(ring, "io_ring_ctx.cancel_hash")
        bits, size = field(ring, "io_ring_ctx.cancel_hash_bits", 4), 8
    found.append(memory.read(buckets, size << min(bits, _MAX_HASH_BITS)))
    if locked := find_offset("io_ring_ctx.cancel_table_locked"):
        buckets = field(ring[locked:], "io_hash_table.hbs")
        found.append(memory.read(buckets, size << min(bits, _MAX_HASH_BITS)))
    for task in tasks:
        with contextlib.suppress(OSError):
            found.append(
                memory.whole(memory.follow(task, "task_struct.worker_private"), "io_worker")
            )
        with contextlib.suppress(OSError):
            found.append(memory.whole(memory.follow(task, "task_struct.io_uring"), "io_uring_task"))
            found.append(memory.whole(field(found[-1], "io_uring_task.io_wq"), "io_wq"))
    return found


def _requests(memory: KernelMemory, ring: int, pending: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Requests are allocated together, so each page that has one is searched for more."""
    size, seen = offset("io_kiocb"), {ring - ring % PAGE}
    stride = size + -size % _CACHE_LINE
    mark, mark_at = ring.to_bytes(8, "little"), offset("io_kiocb.ctx")
    while pending:
        content = pending.pop()
        words = memoryview(content[: len(content) & ~7]).cast("Q")
        for page in {each - each % PAGE for each in words if each in KERNEL_DATA_ADDRESSES} - seen:
            seen.add(page)
            with contextlib.suppress(OSError):
                slab = memory.read(page, PAGE)
                for at in range(0, PAGE, _CACHE_LINE if PAGE % stride else stride):
                    if slab[at + mark_at : at + mark_at + 8] == mark:
                        pending.append(slab[at : at + size])
                        yield page + at, pending[-1]


def _provided_buffers(memory: KernelMemory, ring: bytes) -> Iterator[bytes]:
    """Yields the buffers of IORING_OP_PROVIDE_BUFFERS.

    A ring of buffers is the process's own memory.
    """
    if not (groups := find_offset("io_ring_ctx.io_bl_xa")):
        return
    entries = [field(ring[groups:], "xarray.xa_head")]
    # Before Linux 6.9, the first groups are in an array.
    if find_offset("io_ring_ctx.io_bl") and (array := field(ring, "io_ring_ctx.io_bl")):
        entries += range(
            array, array + _NODE_SLOTS * offset("io_buffer_list"), offset("io_buffer_list")
        )
    for entry in entries:
        if entry not in KERNEL_DATA_ADDRESSES or len(entries) > 2 * _MAX_ENTRIES:
            continue
        if entry % 4 == _IS_NODE:
            entries += memory.words(entry - _IS_NODE + offset("xa_node.slots"), _NODE_SLOTS)
            continue
        # The head of the list shares its place with the address of a ring of buffers.
        with contextlib.suppress(OSError):
            if memory.follow(memory.words(entry, 1)[0], "list_head.prev") == entry:
                yield from (memory.whole(link, "io_buffer") for link in memory.links(entry))
