"""A process: its image, its files in /proc, and ptrace."""
