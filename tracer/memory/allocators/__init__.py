"""The allocators that memtrace knows, and which of them a process uses."""
