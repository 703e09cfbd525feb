"""One package for each tracing command. None imports another."""
