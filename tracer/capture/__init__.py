"""What a trace found: its model, and the files that hold it."""
