"""Turns JSON schemas into rules of llguidance's grammar."""
