"""Short convolutions and the gated delta rule, for sessions that are padded to one length.

Each function takes inputs [sessions, tokens, ...] and the sessions' state. It returns the outputs, and the state after
each of the tokens listed in `kept` [sessions, any number]. A state is float32, and is rounded to that after each token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.layers import DELTA_NORM_EPS, Convolution, DeltaRule


def convolve(layer: Convolution, x: Tensor, state: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve x [sessions, tokens, channels]. The state is [sessions, taps - 1, channels]."""
    windows = torch.cat([state, x.float()], 1).unfold(1, layer.weight.shape[1], 1)  # [sessions, tokens, channels, taps]
    outputs = (windows * layer.weight).sum(-1)
    outputs = outputs if layer.bias is None else outputs + layer.bias
    return F.silu(outputs) if layer.has_silu else outputs, _after(windows[..., 1:].transpose(2, 3), kept)


def scan(rule: DeltaRule, qkv: Tensor, logits: Tensor, state: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule token by token. The state is [sessions, value heads, key_dim, value_dim]."""
    size, group = rule.key_heads * rule.key_dim, rule.value_heads // rule.key_heads

    def for_value_heads(x: Tensor) -> Tensor:
        x = x.unflatten(2, (-1, 1, rule.key_dim))
        x = x * (x.square().sum(-1, keepdim=True) + DELTA_NORM_EPS).rsqrt()
        return x.repeat(1, 1, group, 1, 1) if rule.is_tiled else x.repeat_interleave(group, 2)

    queries, keys = for_value_heads(qkv[..., :size]) * rule.key_dim**-0.5, for_value_heads(qkv[..., size : 2 * size])
    values = qkv[..., 2 * size :].unflatten(2, (-1, 1, rule.value_dim))
    strengths, steps = logits.chunk(2, -1)
    # Padding, which follows a session's last kept token, leaves the state as it is.
    is_token = (torch.arange(qkv.shape[1], device=qkv.device) <= kept[:, -1:])[..., None]
    strengths = (strengths.sigmoid() * is_token)[..., None, None]
    decays = (-rule.decay_rates * F.softplus(steps + rule.decay_biases) * is_token).exp()[..., None, None]
    outputs, states = [], []
    for query, key, value, strength, decay in zip(
        *(each.unbind(1) for each in (queries, keys, values, strengths, decays)), strict=True
    ):
        matrix = state * decay
        matrix = torch.addcmul(matrix, key.mT, strength * (value - key @ matrix))
        outputs.append(query @ matrix)
        state = matrix.float()
        if kept.shape[1] > 1:
            states.append(state)
    return torch.stack(outputs, 1).flatten(2), _after(torch.stack(states, 1), kept) if states else state[:, None]


def _after(states: Tensor, kept: Tensor) -> Tensor:
    return states[torch.arange(len(kept), device=kept.device)[:, None], kept]
