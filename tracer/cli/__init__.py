"""The command line: one file a command, the shared options, and the one place for errors."""
