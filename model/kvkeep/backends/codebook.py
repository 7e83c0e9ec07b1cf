"""The K/V format of `int4`, whose numbers are fitted to the model.

A row is one key or value. It is stored as the nearest of its head's few *centres*, and the rest as one small integer
code for each channel, of 5 bits on average. With `levels` codes, a channel stands for

    centre + scale * spread * ((2 * code + 1) / levels - 1)

The row's bytes are its codes end to end, lowest bit first, and then a 16-bit tag: the centre's number in its low 4
bits, and above them the exponent and the first 4 mantissa bits of the float32 scale.

Some channels of a key move attention far more than others, and get more bits. A value's channels matter alike, so they
are first mixed by a Hadamard matrix, which spreads out the few large ones. Attention is linear in the values, and so
need only unmix its result. Keys are not mixed, since each would have to be unmixed before its rotation.
"""

import functools
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.codec import KEY, VALUE

GROUP = 16  # channels that are mixed, and unpacked, together. A row is padded to whole groups.
MEAN_BITS, FEWEST_BITS, MOST_BITS = 5, 2, 7  # a group's codes must lie within 16 bytes
CENTRES = 16
SCALE_SHIFT = 19  # the bits of a float32 that a scale lacks
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-30, 2.0**30
SPREAD_BITS = 6  # significant ones
SPREAD_FLOOR = 0.1  # this share of the head's median variance is added to each channel's, for text unlike the sample
CLUSTERING_ROUNDS, PULL_TO_MEAN = 4, 0.5


def padded_size(head_dim: int) -> int:
    return head_dim + -head_dim % GROUP


def coded_row_bytes(head_dim: int) -> int:
    return padded_size(head_dim) * MEAN_BITS // 8 + 2


@dataclass(frozen=True, eq=False)
class Codebook:
    """Encodes and decodes `int4` rows. Its tensors are [cache_heads, KEY or VALUE, ...], over padded channels."""

    head_dim: int
    centres: Tensor  # [..., CENTRES, channels]
    spreads: Tensor  # [..., channels] the typical distance from the centre
    bits: Tensor  # [..., channels]

    @classmethod
    def fit(cls, entries: Tensor, query_power: Tensor) -> Self:
        """Fit to the K/V of a sample text, [cache_heads, tokens, 2, head_dim].

        `query_power` [cache_heads, head_dim] is the sum of squares of the queries that meet each head's keys.
        """
        head_dim = entries.shape[-1]
        heads = (_fit_head(*each) for each in zip(entries, query_power, strict=True))
        return cls(head_dim, *map(torch.stack, zip(*heads, strict=True)))

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)[1:]]

    def to(self, device: torch.device) -> Self:
        return type(self)(self.head_dim, *(tensor.to(device) for tensor in self.tensors))

    @functools.cached_property
    def first_bits(self) -> Tensor:
        """Where each channel's code begins in a row."""
        return self.bits.cumsum(-1) - self.bits

    def encode(self, values: Tensor, part: int, heads: Tensor) -> Tensor:
        spreads, levels = self.spreads[heads, part], 1 << self.bits[heads, part]
        rests = (_prepared(values.float(), part)[..., None, :] - self.centres[heads, part]) / spreads[..., None, :]
        peak, centre = rests.abs().amax(-1).nan_to_num().min(-1, keepdim=True)
        rest = rests.take_along_dim(centre[..., None], -2)[..., 0, :]
        short_scale = (peak.clamp(SMALLEST_SCALE, LARGEST_SCALE).view(torch.int32) >> SCALE_SHIFT) + 1  # rounded up
        scale = (short_scale << SCALE_SHIFT).view(torch.float32)
        codes = ((rest / scale + 1) * levels / 2 - 0.5).nan_to_num().clamp(min=0).minimum(levels - 1).round().long()

        first_bits = self.first_bits[heads, part].expand_as(codes)
        shifted, row = codes << first_bits % 8, codes.new_zeros(*codes.shape[:-1], coded_row_bytes(self.head_dim))
        row.scatter_add_(-1, first_bits // 8, shifted & 255).scatter_add_(-1, first_bits // 8 + 1, shifted >> 8)
        tag = short_scale * CENTRES + centre
        return torch.cat([row[..., :-2], tag & 255, tag >> 8], -1).to(torch.uint8)

    def decode(self, rows: Tensor, part: int, heads: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        first_bits, levels = self.first_bits[heads, part], (1 << self.bits[heads, part]).short()
        pairs = rows[..., :-1].short() | rows[..., 1:].short() << 8  # the two bytes that begin at each byte
        holders = pairs.gather(-1, (first_bits // 8).expand(*rows.shape[:-1], -1))
        codes, tag = holders >> (first_bits % 8).short() & levels - 1, pairs[..., -1].int() & 0xFFFF
        scales = (tag // CENTRES << SCALE_SHIFT).view(torch.float32)[..., None]
        rest = ((2 * codes + 1) / levels - 1) * self.spreads[heads, part] * scales
        values = rest + self.centres[heads, part, tag % CENTRES]
        return (_mixed(values) if part == VALUE else values)[..., : self.head_dim].to(dtype)


def _prepared(values: Tensor, part: int) -> Tensor:
    padded = F.pad(values, (0, -values.shape[-1] % GROUP))
    return _mixed(padded) if part == VALUE else padded


def _mixed(values: Tensor) -> Tensor:
    """Multiply each group of channels by the orthonormal Hadamard matrix, which is its own inverse."""
    for distance in (1, 2, 4, 8):
        low, high = values.unflatten(-1, (-1, 2, distance)).unbind(-2)
        values = torch.stack([low + high, low - high], -2).flatten(-3)
    return values / GROUP**0.5


def _fit_head(entries: Tensor, query_power: Tensor) -> tuple[Tensor, ...]:
    """Return one head's part of each of a `Codebook`'s tensors."""
    rows = torch.stack([_prepared(entries[:, part].double(), part) for part in (KEY, VALUE)])
    # The first token draws most of the attention in many heads, and is unlike all others. It is a centre by itself.
    # So is zero, since the values of such tokens are small.
    first, others = rows[:, :1], rows[:, 1:] if len(entries) > 1 else rows
    centres, rests = _cluster(others, CENTRES - 2)
    variances = rests.square().mean(1)
    variances = variances + SPREAD_FLOOR * variances.median(-1, keepdim=True).values + 1e-12
    variances[VALUE] = variances[VALUE].mean()
    # Rotation turns the two channels of a pair into each other.
    pair_power = _prepared(query_power.double(), KEY).view(-1, 2).mean(1).repeat_interleave(2)
    bits = _share_bits(torch.stack([variances[KEY] * pair_power + 1e-30, variances[VALUE]]))
    mantissas, exponents = variances.sqrt().frexp()
    spreads = (mantissas * 2**SPREAD_BITS).round().ldexp(exponents - SPREAD_BITS)
    return torch.cat([torch.zeros_like(first), first, centres], 1).float(), spreads.float(), bits


def _cluster(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Run k-means on rows [2, tokens, channels]. Returns the centres, and each row less its centre.

    A centre with few rows is pulled towards the mean of all, since it would otherwise fit only the sample.
    """
    mean, centres = rows.mean(1, keepdim=True), rows[:, torch.arange(count) * rows.shape[1] // count]
    deviations = (rows - mean).square().mean(1, keepdim=True).sqrt() + 1e-6
    standard = (rows - mean) / deviations
    for _ in range(CLUSTERING_ROUNDS):
        nearest = torch.cdist(standard, (centres - mean) / deviations).argmin(-1)
        members = F.one_hot(nearest, count).double()
        centres = (members.mT @ rows + PULL_TO_MEAN * mean) / (members.sum(1)[..., None] + PULL_TO_MEAN)
    return centres, rows - members @ centres


def _share_bits(costs: Tensor) -> Tensor:
    """Give each bit to the channel whose error costs most. A bit cuts a channel's squared error to a quarter."""
    channels, spare = costs.shape[-1], MOST_BITS - FEWEST_BITS
    gains = (costs[..., None] / 4.0 ** torch.arange(spare)).flatten(-2)
    winners = gains.argsort(descending=True, stable=True)[..., : channels * (MEAN_BITS - FEWEST_BITS)] // spare
    return torch.full(costs.shape, FEWEST_BITS).scatter_add(-1, winners, torch.ones_like(winners))
