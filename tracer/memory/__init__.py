"""What a process's heap holds, and what can still reach it."""
