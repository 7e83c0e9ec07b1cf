"""Routed experts: each chosen expert is applied to the tokens that chose it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvkeep.backends.layers import Routing


def choose(routing: Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their shares, both as [tokens, chosen]."""
    scores = logits.sigmoid() if routing.score == "sigmoid" else logits.softmax(-1)
    experts = (scores if routing.bias is None else scores + routing.bias).topk(routing.chosen).indices
    shares = scores.gather(1, experts)
    shares = shares / shares.sum(-1, keepdim=True) if routing.is_normalised else shares
    return experts, shares if routing.gains is None else shares * routing.gains[experts]


def mix(routing: Routing, experts: Sequence[Callable[[Tensor], Tensor]], x: Tensor, logits: Tensor) -> Tensor:
    chosen, shares = choose(routing, logits)
    order = chosen.flatten().argsort()
    groups = x[order // routing.chosen].split(chosen.flatten().bincount(minlength=len(experts)).tolist())
    outputs = torch.cat([expert(rows) for expert, rows in zip(experts, groups, strict=True) if len(rows)])
    return (outputs[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1)
