"""Which blocks of a process image are reachable, and which are lost."""
