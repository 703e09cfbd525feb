"""The scan of a live process: pauses, pointers that move, and roots in the kernel."""
