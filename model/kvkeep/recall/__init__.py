"""Indexes a stream's text, and finds the passages that match a query."""
