"""Skimming: of the text that a turn would have to read, it reads only what is pinned and the newest tokens.

Under a policy that evicts, text from long before the window has almost no effect on what the model does next.
That does not hold for a delta net, whose state remembers text of any age. So such a model skims only when asked to.
"""

from collections.abc import Sequence

from kvkeep.backends.shape import Shape
from kvkeep.engine.plan import pinned_beside
from kvkeep.errors import InputError
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import LARGEST, Policy, ScoredPolicy
from kvkeep.session.requests import Generate
from kvkeep.session.splice import Splice
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import Span, common, total, without

# The default, in budgets. A scored policy would have kept some of the older text, so it reads more. docs/histories.md
# has the measurements.
POSITIONAL_BUDGETS, SCORED_BUDGETS = 2, 4


def default_skim(shape: Shape, policy: Policy, pins: Sequence[Span]) -> int:
    """Return how many of the newest tokens a chat reads by default. Pinned tokens are read anyway, and do not count."""
    if policy.limit is None:
        return 0
    if shape.has_delta_layers:
        return LARGEST
    # The oldest entry that the policy keeps must have been read with the sliding layers' windows full.
    lead = shape.sliding.longest_distance if shape.sliding else 0
    budget = max(1, policy.limit - total(policy.pinned) - pinned_beside(policy, pins))
    if isinstance(policy, Auto):
        return lead + budget  # its budget is so large that each one more would take minutes to read
    return lead + budget * (SCORED_BUDGETS if isinstance(policy, ScoredPolicy) else POSITIONAL_BUDGETS)


def reads_afresh(toolkit: Toolkit, request: Generate) -> bool:
    """Whether skimming is explicitly off, so that the history must be tokenised as it would be for a new session."""
    return (toolkit.skim if request.skim is None else request.skim) == 0


def skim_size(toolkit: Toolkit, request: Generate, policy: Policy, pins: Sequence[Span]) -> int:
    """Return how many of the newest tokens the turn reads. 0 means all of them."""
    if request.skim and request.score_prompt:
        raise InputError("a prompt that is scored must be read whole; leave skim out", "skim")
    if request.skim is not None:
        return request.skim
    if request.score_prompt or policy.limit is None:
        return 0
    if toolkit.skim is not None:
        return toolkit.skim
    return default_skim(toolkit.model.shape, policy, pins) if request.is_history else 0


def skims_for(toolkit: Toolkit, request: Generate, splice: Splice, policy: Policy, pins: Sequence[Span]) -> list[Span]:
    """Return the spans that the turn skims.

    A request's own `skim` counts back from the prompt's end, and a default counts back from its newest message.
    """
    start, end = 0 if request.rebuild else splice.kept_tokens, splice.end - splice.unread
    spans = common([splice.trimmed_span], [(start, end - 1)])
    fits = isinstance(policy, Auto) and request.skim is None and end <= policy.limit
    if not fits and (size := skim_size(toolkit, request, policy, pins)):
        if request.skim is None and request.has_messages:
            newest = len(splice.messages) - 1 if splice.question is None and not splice.started else splice.question
            end = min(end, splice.start_of(max(0, newest) if newest is not None else None))
        spans.append((start, end - size))
    return unpinned([span for span in spans if span[0] < span[1]], policy, pins)


def unpinned(spans: Sequence[Span], policy: Policy, pins: Sequence[Span]) -> list[Span]:
    return without(spans, [*policy.pinned, *pins])
