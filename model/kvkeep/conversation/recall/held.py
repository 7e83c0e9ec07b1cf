"""Predicts which positions a cache will hold once a turn's prompt has been read."""

from itertools import chain, takewhile

from kvkeep.engine.log import Log, Recall, Skim
from kvkeep.engine.request import TurnRequest, session_pins
from kvkeep.engine.session import Session
from kvkeep.policies.base import ScoredPolicy
from kvkeep.spans import Span, common, total, without


def held_after(session: Session, request: TurnRequest, recalled: int = 0) -> list[Span]:
    """Return the positions held after the prompt and `recalled` recalled tokens are read, as sorted, disjoint spans.

    The request's policy must be resolved, and must be one that evicts. The result is exact for a positional policy. For
    a scored policy it is an estimate: what every head holds now, or only the newest text if the prompt evicts.
    """
    policy, state = request.policy, None if request.rebuild else session.state
    end = len(session.log.tokens) + len(request.prompt)
    # The newest token read is always held, and everything after it is still to be read.
    alive = [*state.kept, (state.kept[-1][1], end)] if state and state.kept else [(0, end)]
    pins, skims = sorted(chain(*session_pins(session, request))), list(request.skims)
    window_start = end + recalled - policy.recall_window
    # Text recalled in earlier turns takes up room in the window too, so the window starts later in the stream.
    # Skimmed text takes up none.
    for event in reversed([*(() if request.rebuild else session.log.events), *(Skim(*span) for span in request.skims)]):
        if (event.end if isinstance(event, Skim) else event.at) <= window_start or getattr(event, "rebuild", False):
            break
        if isinstance(event, Recall):
            window_start = min(event.at, window_start + len(event.tokens))
        elif isinstance(event, Skim):
            window_start -= event.end - event.at
            skims.append(event.span)
    # Pins from before the window take their room from it, which may bring more pins to lie before it.
    for start, stop in without(pins, policy.pinned):
        window_start += stop - start if start < window_start else 0
    safe = [*policy.pinned, *pins, (window_start, end)]
    if isinstance(policy, ScoredPolicy):
        used = (state.context_used + end - state.position if state else end) - total(request.skims)
        safe += [(0, end)] if used + recalled <= policy.limit else []
    return without(common(alive, safe), skims)


def recalled_since(log: Log, position: int) -> list[Span]:
    """The spans of which copies were read from this position on."""
    recent = takewhile(lambda event: event.at >= position, reversed(log.events))
    return [span for event in recent if isinstance(event, Recall) for span in event.spans]
