"""Defaults that a command's help shows, kept apart so that it need not import torch."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_EMBEDDING_MODEL = "intfloat/e5-small-v2"
DEFAULT_POLICY = "auto"
