"""Measures what eviction costs. Each folder is one command."""
