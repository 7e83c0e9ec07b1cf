"""Trains the small character model."""
