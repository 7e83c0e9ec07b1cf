"""Measures what eviction does to a model's output."""
