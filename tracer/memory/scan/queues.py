"""The bytes that wait in the kernel's queues. Reading them takes none out, and opens no file."""

import ctypes
import errno
import mmap
import socket
from collections.abc import Iterator
from ctypes import c_uint32, c_uint64

from tracer.kernel.memory import KernelMemory, field, find_offset, offset
from tracer.structures import array_in, structure

_MAX_PIPE_BUFFERS, _MAX_FRAGMENTS, _MAX_BUFFER_BYTES = 2**20, 64, 2**24
_MAX_AIO_CONTEXTS = _MAX_WAITING_CONNECTIONS = 2**16
_LISTENING = 10
_Fragment = structure("skb_frag_t", page=c_uint64, len=c_uint32, offset=c_uint32)


def pipe_contents(memory: KernelMemory, pipe: int) -> Iterator[bytes]:
    """Takes a struct pipe_inode_info. The oldest bytes come first."""
    info, size = memory.whole(pipe, "pipe_inode_info"), offset("pipe_buffer")
    head, tail, slots = (
        field(info, f"pipe_inode_info.{n}", 4) for n in ("head", "tail", "ring_size")
    )
    if not (head - tail) % 2**32 <= slots <= _MAX_PIPE_BUFFERS:
        raise OSError(errno.EAGAIN, "the pipe has changed")
    for slot in range(tail, tail + (head - tail) % 2**32):
        buffer = memory.read(field(info, "pipe_inode_info.bufs") + slot % slots * size, size)
        length, start = (field(buffer, f"pipe_buffer.{n}", 4) for n in ("len", "offset"))
        yield _in_page(memory, field(buffer, "pipe_buffer.page"), length, start)


def socket_queues(memory: KernelMemory, sock: int) -> list[int]:
    """What a struct sock has received, and what it has sent that may not have arrived."""
    content, received = memory.whole(sock, "sock"), offset("sock.sk_receive_queue")
    kind = field(content, "sock.sk_type", 2), field(content, "sock.sk_protocol", 2)
    is_listening = field(content, "sock_common.skc_state", 1) == _LISTENING
    queues = [sock + received, sock + offset("sock.sk_write_queue")]
    if field(content, "sock_common.skc_family", 2) == socket.AF_UNIX:
        if is_listening:
            return [
                memory.follow(each, "sk_buff.sk") + received for each in memory.links(queues[0])
            ]
        if find_offset("unix_sock.peer") and (peer := memory.follow(sock, "unix_sock.peer")):
            queues.append(peer + received)
    elif kind == (socket.SOCK_DGRAM, socket.IPPROTO_UDP):
        queues.append(sock + offset("udp_sock.reader_queue"))
    elif kind == (socket.SOCK_STREAM, socket.IPPROTO_TCP) and is_listening:
        waiting = sock + offset("inet_connection_sock.icsk_accept_queue")
        request = memory.follow(waiting, "request_sock_queue.rskq_accept_head")
        while request and len(queues) < _MAX_WAITING_CONNECTIONS:
            queues.append(memory.follow(request, "request_sock.sk") + received)
            request = memory.follow(request, "request_sock.dl_next")
    return queues


def socket_contents(memory: KernelMemory, queue: int) -> Iterator[bytes]:
    for buffer in memory.links(queue):
        yield from _buffer_contents(memory, buffer)


def queued_signals(memory: KernelMemory, pending: int) -> Iterator[bytes]:
    """Takes a struct sigpending. sigqueue and timers send a pointer along."""
    for link in memory.links(pending + offset("sigpending.list")):
        yield memory.whole(link + offset("sigqueue.info"), "kernel_siginfo")


def signal_stack(memory: KernelMemory, task: int) -> Iterator[bytes]:
    """A program may give its stack for signals to sigaltstack, and forget it."""
    yield memory.read(task + offset("task_struct.sas_ss_sp"), 8)


def aio_requests(memory: KernelMemory, task: int) -> Iterator[bytes]:
    """Yields the requests of io_submit that may wait without end, as a poll does."""
    if not find_offset("mm_struct.ioctx_table"):
        return
    if table := memory.follow(task, "task_struct.mm", "mm_struct.ioctx_table"):
        count = min(
            _MAX_AIO_CONTEXTS, field(memory.whole(table, "kioctx_table"), "kioctx_table.nr", 4)
        )
        for context in filter(None, memory.words(table + offset("kioctx_table.table"), count)):
            for link in memory.links(context + offset("kioctx.active_reqs")):
                yield memory.whole(link - offset("aio_kiocb.ki_list"), "aio_kiocb")


def _buffer_contents(memory: KernelMemory, address: int, depth: int = 0) -> Iterator[bytes]:
    buffer = memory.whole(address, "sk_buff")
    length, paged = (field(buffer, f"sk_buff.{name}", 4) for name in ("len", "data_len"))
    if not paged <= length <= _MAX_BUFFER_BYTES:
        raise OSError(errno.EAGAIN, "the buffer has changed")
    yield memory.read(field(buffer, "sk_buff.data"), length - paged)
    if not paged:
        return
    shared = field(buffer, "sk_buff.head") + field(buffer, "sk_buff.end", 4)
    info = memory.read(shared, offset("skb_shared_info.frags"))
    count = min(_MAX_FRAGMENTS, field(info, "skb_shared_info.nr_frags", 1))
    fragments = memory.read(shared + len(info), count * ctypes.sizeof(_Fragment))
    for each in array_in(_Fragment, fragments):
        yield _in_page(memory, each.page, each.len, each.offset)
    chained = 0 if depth else field(info, "skb_shared_info.frag_list")
    for _ in range(_MAX_FRAGMENTS):
        if chained:
            yield from _buffer_contents(memory, chained, 1)
            chained = memory.follow(chained, "sk_buff.next")


def _in_page(memory: KernelMemory, page: int, length: int, start: int) -> bytes:
    if not page or page % offset("page") or start + length > _MAX_BUFFER_BYTES + mmap.PAGESIZE:
        raise OSError(errno.EAGAIN, "the buffer has changed")
    return memory.read(memory.page_address(page) + start, length)
