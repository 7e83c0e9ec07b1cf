"""Reads logs into caches and samples tokens, for many turns in one batch."""
