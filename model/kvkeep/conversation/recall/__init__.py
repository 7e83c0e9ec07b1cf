"""Recall: finds evicted text that is relevant to a new prompt, so that it can be read again."""
