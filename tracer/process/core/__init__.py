"""A process image from a core file. The file is untrusted, and may be cut short."""
