"""The `rss` investigation: which processes grow, in what memory, and who touches it."""
