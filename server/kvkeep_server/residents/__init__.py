"""Sessions in the server's memory, and their way to and from the store."""
