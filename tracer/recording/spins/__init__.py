"""Finds the threads that use CPU time and make no progress."""
