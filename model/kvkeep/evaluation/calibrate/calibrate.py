"""Finds shares from passages: it measures each head's costs, and then picks the sizes that make their sum least."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep.errors import ModelError
from kvkeep.evaluation.calibrate.costs import head_costs
from kvkeep.evaluation.calibrate.gradients import Tracer
from kvkeep.models.load import ModelFiles

# As parts of a passage's length: the sizes at which costs are estimated, and the mean size that the shares are best
# for.
SIZES, MEAN_SIZE = (1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4), 1 / 8
SMALLEST_SIZE, FINE_SIZES = 8, 200


def calibrate(
    model_files: ModelFiles, passages: Sequence[Sequence[int]], device: torch.device, advance: Callable[[int], None]
) -> list[list[int]]:
    """Return the shares as [layers, kv_heads]. The passages are of one length. `advance` counts layers."""
    shape, length = model_files.shape, len(passages[0])
    sizes = np.unique(np.maximum(SMALLEST_SIZE, length * np.array(SIZES)).astype(np.int64))
    tracer, start = Tracer(model_files.weights(), device), length // 4
    costs = np.zeros((shape.layers, shape.kv_heads, len(sizes)))
    for passage in passages:
        for layer, trace, gradient in tracer.layers(passage, start):
            costs[layer] += head_costs(trace, gradient, torch.from_numpy(sizes).to(device), start).cpu().numpy()
            advance(1)
    if not np.isfinite(costs).all():
        raise ModelError("the model's gradients are not finite; its weights may be damaged")
    mean = max(2 * SMALLEST_SIZE, length * MEAN_SIZE)
    return cheapest_sizes(costs.reshape(shape.cache_heads, -1), sizes, mean).reshape(shape.layers, -1).tolist()


def cheapest_sizes(costs: NDArray[np.float64], sizes: NDArray[np.int64], mean: float) -> NDArray[np.int64]:
    """Choose each head's size so that their mean is at most `mean`, and the sum of their `costs` [heads, sizes] least.

    Entries are given a price, and each head takes the size that is cheapest at that price. The price is the lowest at
    which they fit. Between two of the `sizes`, a cost is taken to be a power of the size.
    """
    fine = np.unique(np.geomspace(sizes[0], sizes[-1], FINE_SIZES).round().astype(np.int64))
    curves = np.exp([np.interp(np.log(fine), np.log(sizes), np.log(own + 1e-30)) for own in costs])

    def at_price(price: float) -> NDArray[np.int64]:
        return fine[(curves + price * fine).argmin(1)]

    low, high = 0.0, float(curves.max())
    for _ in range(60):
        price = (low + high) / 2
        low, high = (price, high) if at_price(price).mean() > mean else (low, price)
    return at_price(high)
