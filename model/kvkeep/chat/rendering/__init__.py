"""Renders messages as a stream of tokens, using the model's own chat template."""
