"""Predicts which positions a cache will hold once a turn's prompt has been read."""

from bisect import bisect_left, bisect_right

from kvkeep.engine.log import Recall, Span
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.policies.base import ScoredPolicy


def held_after(session: Session, request: TurnRequest, recalled: int = 0) -> list[Span]:
    """Return the positions held after the prompt and `recalled` recalled tokens are read, as sorted, disjoint spans.

    The request's policy must be resolved, and must be one that evicts. The result is exact for a positional policy. For
    a scored policy it is an estimate: the protected positions, plus those that every head holds now.
    """
    policy, state = request.policy, None if request.rebuild else session.state
    end = len(session.log.tokens) + len(request.prompt)
    # The newest token read is always held, and everything after it is still to be read.
    alive = [*state.kept, (state.kept[-1][1], end)] if state and state.kept else [(0, end)]
    window_start = end + recalled - policy.recall_window
    # Text recalled in earlier turns takes up room in the window too, so the window starts later in the stream.
    for event in () if request.rebuild else reversed(session.log.events):
        if event.at <= window_start or getattr(event, "rebuild", False):
            break
        if isinstance(event, Recall):
            window_start = min(event.at, window_start + len(event.tokens))
    safe = [(policy.pinned.start, policy.pinned.stop), (window_start, end)]
    if isinstance(policy, ScoredPolicy):
        used = state.context_used + end - state.position if state else end
        safe += [(0, end)] if used + recalled <= policy.budget else state.kept if state else []
    return _common(merged(alive), merged(safe))


def merged(spans: list[Span]) -> list[Span]:
    """Sort the spans, join those that touch or overlap, and drop empty ones."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return result


def _common(some: list[Span], others: list[Span]) -> list[Span]:
    """Intersect two lists of sorted, disjoint spans."""
    stops = [stop for _, stop in others]
    return [
        (max(a, c), min(b, d))
        for a, b in some
        for c, d in others[bisect_right(stops, a) : bisect_left(stops, b) + 1]
        if c < b
    ]
