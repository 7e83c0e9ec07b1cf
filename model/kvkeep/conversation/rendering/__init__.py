"""From messages to a stream of tokens, by the model's own chat template."""
