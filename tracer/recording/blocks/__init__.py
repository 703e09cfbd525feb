"""The kernel's tables of blocks, and their history over a trace."""
