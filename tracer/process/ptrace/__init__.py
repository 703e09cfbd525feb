"""All use of ptrace. A helper process stops threads so that no target can tell."""
