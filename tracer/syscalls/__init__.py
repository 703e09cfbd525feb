"""The `syscalls` investigation: a stream of calls, and their summary."""
