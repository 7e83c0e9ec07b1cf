"""Finding evicted text that bears on a new prompt, so that it can be read again."""
