"""The cap on K/V: the queue of turns that wait for memory, and which idle caches are dropped."""
