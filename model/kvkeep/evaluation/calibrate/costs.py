"""What it would cost to cut each head to each size, estimated from one pass with the whole cache."""

import torch
from torch import Tensor

from kvkeep.evaluation.calibrate.gradients import Trace
from kvkeep.policies.base import DEFAULT_FIRST
from kvkeep.policies.fade import Fade, fade_scores

EVICTIONS = 64  # in a passage


def head_costs(trace: Trace, gradient: Tensor, sizes: Tensor, start: int) -> Tensor:
    """Return [kv_heads, sizes]: the KL, in nats for each token from `start` on, that cutting one head would add.

    It runs `fade`'s evictions on the traced attention, for all sizes at once. The KL that a small change in a head's
    output adds is about half the square of that change's product with the gradient.
    """
    heads, group, length, _ = trace.queries.shape
    stride, half_life, device = max(1, length // EVICTIONS), Fade().half_life, gradient.device
    held = torch.zeros(heads, len(sizes), length, device=device)  # 1 for an entry that the head of that size holds
    attention, costs = torch.zeros_like(held), torch.zeros(heads, len(sizes), device=device)
    for first in range(0, length, stride):
        end = min(first + stride, length)
        logits = trace.queries[:, :, first:end] @ trace.keys[:, None, :end].mT
        # Query heads and tokens are joined as rows. These are the weights with nothing evicted: [heads, rows, end].
        weights = logits.masked_fill_(~trace.visible[first:end, :end], -torch.inf).softmax(-1).flatten(1, 2)
        held[..., first:end] = 1
        weight_held = (held[..., :end] @ weights.mT).clamp_(min=1e-12)  # [heads, sizes, rows]
        if first >= start:
            effects = weights * (gradient[:, :, first:end].flatten(1, 2) @ trace.values[:, :end].mT)
            change = held[..., :end] @ effects.mT / weight_held - effects.sum(-1)[:, None]
            costs += change.unflatten(-1, (group, -1)).sum(2).square().sum(-1) / 2
        fading = 0.5 ** (torch.arange(end - first - 1, -1, -1, device=device).repeat(group) / half_life)
        attention[..., :end] = attention[..., :end] * 0.5 ** (stride / half_life) + fading / weight_held @ weights

        ages = torch.arange(end, 0, -1, device=device)
        scores = fade_scores(attention[..., :end], ages, sizes[:, None] + stride, half_life)
        scores[..., :DEFAULT_FIRST] = torch.inf
        scores.clamp_(max=1e30).masked_fill_(held[..., :end] == 0, torch.inf)  # so that none is evicted twice
        for index, size in enumerate(sizes.tolist()):
            if (excess := min(end - first, end - size)) > 0:
                held[:, index].scatter_(1, scores[:, index].topk(excess, largest=False, sorted=False).indices, 0)
    return costs / (length - start)
