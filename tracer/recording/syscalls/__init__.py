"""The system call recorder, and the notation that its calls are shown in."""
