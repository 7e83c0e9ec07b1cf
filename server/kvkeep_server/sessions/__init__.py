"""Finds the session that a request is for, and locks it for that request."""
