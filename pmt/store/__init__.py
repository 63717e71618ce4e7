"""Where rows live: the `Store` interface and its implementations."""
