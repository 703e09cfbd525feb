"""What every investigation shares: the trace loop and the loaded BPF programs."""
