"""Which session a request is for, and who holds it."""
