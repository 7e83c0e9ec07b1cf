"""How much memory this machine or container leaves for caches, beside a model."""

import os
from pathlib import Path

import torch

from kvkeep.models.load import Model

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


def machine_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit on any control group that this process is in, as in a container."""
    limits, membership = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree for all controllers, and version 1 has a tree for each.
        tree, name = ("", "memory.max") if not controllers else (controllers, "memory.limit_in_bytes")
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            file = root / "sys/fs/cgroup" / tree / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)
