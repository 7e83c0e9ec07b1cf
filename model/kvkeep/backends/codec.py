"""Converts keys and values between floats and the rows in which they are stored."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

KEY, VALUE = 0, 1  # the parts of an entry
FLOAT16_MAX = 65504.0


class Codec(Protocol):
    """`part` is KEY or VALUE. `heads` has each row's cache head, and broadcasts against the axes before the last."""

    def encode(self, values: Tensor, part: int, heads: Tensor) -> Tensor:
        """Turn floats [..., head_dim] into stored rows."""

    def decode(self, rows: Tensor, part: int, heads: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Turn stored rows into floats [..., head_dim]."""


@dataclass(frozen=True)
class PlainCodec:
    """Stores every row alike: in float32, in float16, or in int8 followed by the four bytes of a float32 scale."""

    stored: torch.dtype

    def encode(self, values: Tensor, part: int, heads: Tensor) -> Tensor:
        if self.stored == torch.float32:
            return values.float()
        if self.stored == torch.float16:
            return values.clamp(-FLOAT16_MAX, FLOAT16_MAX).half()
        scale = (values.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-30)
        return torch.cat([(values / scale).round().to(torch.int8), scale.view(torch.int8)], -1)

    def decode(self, rows: Tensor, part: int, heads: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.stored != torch.int8:
            return rows.to(dtype)
        scale = rows[..., -4:].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return (rows[..., :-4] * scale).to(dtype)
