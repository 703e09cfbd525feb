"""Block sources: the ways in which a process's blocks come to be recorded."""
