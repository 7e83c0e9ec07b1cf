"""Where sessions last: their logs, and snapshots of their caches."""
