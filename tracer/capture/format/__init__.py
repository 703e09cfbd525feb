"""Reading and writing captures and heap profiles."""
