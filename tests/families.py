"""Tiny random checkpoints of the families with experts, fixed state or other unusual layers."""

from tiny import NEWER_FAMILIES, checkpoint


def family(name, **changes):
    """The folder of a checkpoint. `name` is a key of `NEWER_FAMILIES`; `tiny` and `tiny_chat` take those too."""
    assert name in NEWER_FAMILIES
    return checkpoint(name, **changes)
