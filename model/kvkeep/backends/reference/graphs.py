"""CUDA graphs for steps in which every session reads one token."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvkeep.backends.reference.batch import Batch, Group

KEPT_GRAPHS = 32
Replay = Callable[[], Tensor]


class CudaCapture:
    """Captures graphs into one pool of memory. They never run at once, so they need only as much as the largest."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = run()
        self._newest = graph  # a pool cannot be used again once its last graph has gone

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphs:
    """One graph for each padded shape. A graph reads the tensors of the batch that it was captured with."""

    def __init__(self, forward: Callable[[Batch], Tensor], capture: Callable[[Callable[[], Tensor]], Replay]) -> None:
        self._forward, self._capture = forward, capture
        self._graphs: OrderedDict[object, tuple[Batch, Replay]] = OrderedDict()
        self._stores: Sequence[Tensor] = ()

    def run(self, batch: Batch, stores: Sequence[Tensor]) -> Tensor:
        """Run the step, and leave its other results in `batch`, as a plain forward pass does.

        `stores` hold the K/V. A graph has their addresses, so all graphs are dropped when one has been replaced.
        """
        if list(map(id, stores)) != list(map(id, self._stores)):
            self._graphs.clear()
            self._stores = stores
        key = batch.wants_queries, *((name, table.shape) for name, table in _inputs(batch))
        if key not in self._graphs:
            # The first step of a shape runs plainly, which also warms up the libraries before the capture.
            result, fixed = self._forward(batch), _without_chunks(batch)
            self._graphs[key] = fixed, self._capture(lambda: self._forward(fixed))
            if len(self._graphs) > KEPT_GRAPHS:
                self._graphs.popitem(last=False)
            return result
        self._graphs.move_to_end(key)
        fixed, replay = self._graphs[key]
        for (_, target), (_, table) in zip(_inputs(fixed), _inputs(batch), strict=True):
            target.copy_(table)
        result = replay()
        for view, done in zip(batch.views, fixed.views, strict=True):
            view.fresh, view.queries = done.fresh, done.queries
            view.groups[0].tallied, view.groups[0].states = done.groups[0].tallied, done.groups[0].states
        return result


def _inputs(batch: Batch) -> list[tuple[str, Tensor]]:
    return [pair for view in batch.views for pair in (("tokens", view.tokens), *view.groups[0].inputs.items())]


def _without_chunks(batch: Batch) -> Batch:
    """The same inputs, in a batch that keeps no session's cache alive."""
    sliding = batch.sliding and _without_chunks(batch.sliding)
    return replace(batch, groups=[Group([], batch.groups[0].inputs)], sliding=sliding)
