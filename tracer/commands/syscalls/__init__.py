"""`syscalls`: a stream of system calls, and their summary."""
