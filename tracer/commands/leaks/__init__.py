"""`leaks`: which code holds heap memory, and whether that is lost."""
