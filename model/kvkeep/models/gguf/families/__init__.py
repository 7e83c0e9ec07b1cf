"""For each family of models: the config and the tensor names that its GGUF files stand for."""
