"""Persistent storage for sessions: their logs, and snapshots of their caches."""
