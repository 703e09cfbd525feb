"""Pure functions from a capture to something that people or programs read."""
