"""CUDA graphs for steps in which every session reads one token."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from kvkeep.backends.reference.batch import Batch, Group

KEPT_GRAPHS = 32
Replay = Callable[[], Tensor]


def capture_on_cuda(run: Callable[[], Tensor]) -> Replay:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Graphs:
    """One graph for each padded shape. A graph reads the tensors of the batch that it was captured with."""

    def __init__(self, forward: Callable[[Batch], Tensor], capture: Callable[[Callable[[], Tensor]], Replay]) -> None:
        self._forward, self._capture = forward, capture
        self._graphs: OrderedDict[object, tuple[Batch, Replay]] = OrderedDict()
        self._pool: Tensor | None = None

    def run(self, batch: Batch, pool: Tensor) -> Tensor:
        """Run the step, and leave its other results in `batch`, as a plain forward pass does."""
        if pool is not self._pool:
            self._graphs.clear()
            self._pool = pool
        (group,) = batch.groups
        key = batch.wants_queries, *((name, table.shape) for name, table in group.inputs.items())
        if key not in self._graphs:
            # The first step of a shape runs plainly, which also warms up the libraries before the capture.
            result = self._forward(batch)
            fixed = Batch(batch.tokens, [Group([], group.inputs)], batch.wants_queries)
            self._graphs[key] = fixed, self._capture(lambda: self._forward(fixed))
            if len(self._graphs) > KEPT_GRAPHS:
                self._graphs.popitem(last=False)
            return result
        self._graphs.move_to_end(key)
        fixed, replay = self._graphs[key]
        fixed.tokens.copy_(batch.tokens)
        for name, table in group.inputs.items():
            fixed.groups[0].inputs[name].copy_(table)
        result = replay()
        batch.fresh, batch.queries, group.tallied = fixed.fresh, fixed.queries, fixed.groups[0].tallied
        return result
