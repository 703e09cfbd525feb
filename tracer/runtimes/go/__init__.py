"""A Go program's own heap profile, read from outside with no probe and no pause."""
