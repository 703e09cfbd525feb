"""`forkcrash`: children that die or hang."""
