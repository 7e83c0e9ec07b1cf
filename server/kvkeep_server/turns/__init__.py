"""Takes a request's turn through the queue and the engine, and stores its result."""
