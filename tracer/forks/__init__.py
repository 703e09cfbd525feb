"""The `forkcrash` investigation: children that die or hang."""
