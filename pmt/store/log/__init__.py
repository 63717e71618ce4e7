"""What lies behind a row cache: a log of records on disk, and a directory of them in memory."""
