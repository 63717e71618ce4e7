"""Tables that keep the rows in use in memory, and the others in a log on disk."""
