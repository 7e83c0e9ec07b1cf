"""The operations that a backend computes, with their weights. `models/blocks.py` puts them together into layers."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from kvkeep.backends.matrices import Matrix

# A gate multiplies a value by a function of another: SiLU, GELU, the sigmoid for "glu", and none for "bilinear".
# "clamped_swiglu" is gpt-oss's: g * sigmoid(1.702 * g) * (v + 1), with g and |v| held below a limit.
Gate = Literal["swiglu", "geglu", "glu", "bilinear", "clamped_swiglu"]
Activation = Gate | Literal["gelu", "softcap"]  # "softcap" is limit * tanh(x / limit)
CLAMPED_SWIGLU_SLOPE = 1.702
DELTA_NORM_EPS = 1e-6


@dataclass(frozen=True)
class Norm:
    """RMS norm or, with a bias, layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Linear:
    """activation(norm(x) @ weight.T + bias): one unit, so that a backend can fuse it."""

    weight: Matrix  # [outputs, inputs]. If gated, the gates' rows come before the values'.
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    limit: float = 0.0  # of an activation that has one

    @property
    def is_gated(self) -> bool:
        return self.activation in get_args(Gate)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // (2 if self.is_gated else 1)


@dataclass(frozen=True)
class Attention:
    """Softmax attention over rows of queries, keys and values side by side. Rotary pairs are adjacent channels."""

    layer: int  # whose K/V it uses: an index among the growing layers or, if `is_sliding`, among the sliding ones
    scale: float
    is_sliding: bool = False
    has_kv: bool = True  # if not, the rows have only queries, and an earlier layer has made the K/V
    reach: int | None = None  # a sliding window that a growing layer has, in entries
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # [heads] a logit that joins the softmax, and has no value
    # A query that follows n entries is also scaled by 1 + growth * log(1 + n // growth_period).
    growth: float = 0.0
    growth_period: int = 1


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself. Its state is the inputs of the last few tokens."""

    weight: Tensor  # [channels, taps], oldest token first
    bias: Tensor | None = None
    has_silu: bool = False


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule (Yang et al. 2024), whose state is a matrix S [key_dim, value_dim] for each value head.

    It takes rows of queries, keys and values, and rows of the logits b and then a, one of each for a value head.
    Queries and keys are scaled to length 1. Each token then does this:

        S = S * exp(-decay_rate * softplus(a + decay_bias))
        S = S + outer(key, sigmoid(b) * (value - key @ S))
        output = query @ S / sqrt(key_dim)
    """

    key_heads: int
    key_dim: int
    value_dim: int
    decay_rates: Tensor  # [value heads]
    decay_biases: Tensor
    is_tiled: bool = False  # the value heads cycle through the key heads, and are not grouped by key head

    @property
    def value_heads(self) -> int:
        return len(self.decay_rates)

    @property
    def key_head_of(self) -> list[int]:
        """For each value head, the head whose queries and keys it uses."""
        heads, group = range(self.value_heads), self.value_heads // self.key_heads
        return [head % self.key_heads if self.is_tiled else head // group for head in heads]


@dataclass(frozen=True)
class Routing:
    """How a token's logits choose its experts, and the share that each gets in the sum of their outputs."""

    chosen: int  # experts for each token
    score: Literal["softmax", "sigmoid"] = "softmax"
    is_normalised: bool = True  # the chosen experts' scores are scaled to a sum of 1
    bias: Tensor | None = None  # [experts] added to the scores for the choice alone
    gains: Tensor | None = None  # [experts] on the shares
