"""`rss`: which processes grow, in what memory, and which code touches it."""
