"""What every investigation shares: its targets and the trace loop."""
