"""A live process: selection, launch, mappings and memory."""
