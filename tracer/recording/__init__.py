"""What the BPF programs see, read back into Python."""
