"""Chooses the device and the backend."""

import logging
from typing import Literal

import torch

from kvkeep.backends.base import Backend
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape
from kvkeep.errors import ModelError
from kvkeep.models.machine import cpus_within_quota

Device = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "reference"]
logger = logging.getLogger("kvkeep")


def choose_device(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise ModelError("torch finds no CUDA device; use --device cpu")
    if device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").add(1).item()  # fails on a GPU that is too old for this build of torch
    except (RuntimeError, AssertionError) as error:
        give_up_gpu(device, error)
        return torch.device("cpu")
    return torch.device("cuda")


def give_up_gpu(device: Device, error: Exception) -> None:
    """Warn that the CPU will be used, or raise if the user asked for the GPU."""
    reason = str(error).strip().partition("\n")[0]
    if device == "cuda":
        raise ModelError(f"the GPU cannot run it ({reason}); use --device cpu") from error
    logger.warning("the GPU cannot run the model, so the CPU does: %s", reason)


def choose_backend(
    shape: Shape, precision: Precision, device: torch.device, backend: BackendName, threads: int | None
) -> Backend:
    if device.type == "cuda" or backend == "reference":
        from kvkeep.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(shape, precision, device, threads)
    logger.info("loading the CPU kernels; the first start compiles them, in about half a minute")
    from kvkeep.backends.cpu.backend import DEFAULT_THREADS, CpuBackend

    return CpuBackend(shape, precision, threads or cpus_within_quota(DEFAULT_THREADS))
