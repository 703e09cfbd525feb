"""Benchmarks. Each module has a `run` that prints its table."""
