"""memtrace: an eBPF tracer for short investigations of live Linux daemons."""

__version__ = "0.1.0"
