"""The terminal chat: a client of a running server."""
