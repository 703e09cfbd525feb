"""Which outstanding blocks a live process can still reach, and which it has lost."""
