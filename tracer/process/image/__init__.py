"""A process's mappings, memory, threads and loaded objects, whether or not it is live."""
