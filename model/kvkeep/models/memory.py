"""How much memory this machine or container leaves for caches, beside a model."""

import torch

from kvkeep.models.load import Model
from kvkeep.models.machine import machine_memory

PROCESS_BYTES = 768 << 20  # Python, torch and the kernels
ROUNDING = 64 << 20


def default_cache_memory(model: Model, processes: int = 1) -> int:
    """Half of what the model's weights leave, for each of so many processes that share the machine.

    It follows the total memory and not what is free, so that it is the same at every start.
    """
    device = model.backend.device
    total, weights = machine_memory(), model.decoder.weight_bytes
    if device.type == "cuda":  # there, GGUF's types are held in 16 bits
        total, weights = torch.cuda.get_device_properties(device).total_memory, 2 * model.decoder.weight_count
    half = (total // processes - max(weights, model.decoder.weight_bytes) - PROCESS_BYTES) // 2
    return max(ROUNDING, half - half % ROUNDING)
