"""Call stacks: gives the unwinder its tables, and turns its output into named frames."""
