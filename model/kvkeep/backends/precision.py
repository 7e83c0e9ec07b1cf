"""How weights and K/V are stored. Every backend uses these formats."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.codebook import coded_row_bytes
from kvkeep.backends.formats import INT8
from kvkeep.errors import ModelError


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # int8 for any quantised format
    kv: torch.dtype  # uint8 for the bytes of `int4` rows

    @classmethod
    def choose(cls, stored: torch.dtype, int8_weights: bool, int8_kv: bool) -> Self:
        if stored not in (torch.float32, torch.float16, torch.bfloat16):
            raise ModelError(f"its weights are {stored}; float32, float16 and bfloat16 are supported")
        # Never bfloat16 for K/V: its short mantissa moves logprobs several times as far as float16's.
        kv = torch.float32 if stored == torch.float32 else torch.float16
        return cls(torch.int8 if int8_weights else stored, torch.int8 if int8_kv else kv)

    @property
    def kv_name(self) -> str:
        return "int4" if self.kv == torch.uint8 else str(self.kv).removeprefix("torch.")

    def row_length(self, head_dim: int) -> int:
        """Elements in one stored key or value. An int8 row ends with the four bytes of its float32 scale."""
        if self.kv == torch.uint8:
            return coded_row_bytes(head_dim)
        return head_dim + 4 if self.kv == torch.int8 else head_dim

    def slot_bytes(self, head_dim: int) -> int:
        """The size of one stored key and its value."""
        return 2 * self.row_length(head_dim) * self.kv.itemsize


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] to int8 [outputs, groups, INT8.weights] and bfloat16 scales [outputs, groups, 1]."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % INT8.weights)).unflatten(1, (-1, INT8.weights))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30).bfloat16()
    return (groups / scales).round_().clamp_(-127, 127).to(torch.int8), scales
