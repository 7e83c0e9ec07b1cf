"""One file for each family of models, which reads its config and tensors into the layers of `blocks.py`."""
