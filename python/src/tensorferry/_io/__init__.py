"""Finding a worker, and keeping a connection to it."""
