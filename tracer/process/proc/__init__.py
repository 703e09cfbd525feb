"""A live process, as /proc shows it."""
