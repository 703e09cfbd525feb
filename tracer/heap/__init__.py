"""The `leaks` investigation: which code holds heap memory."""
