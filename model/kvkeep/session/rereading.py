"""Decides what a session reads again when a pin or a switch of policy needs a rebuild that was not asked for.

Such a rebuild should change little else, so it reads all the text that the cache is likely to hold. Text that the
session has skimmed, or that its client has trimmed, is passed over again.
"""

from kvkeep.backends.shape import Shape
from kvkeep.engine.log import Switch
from kvkeep.policies.base import LARGEST, ScoredPolicy
from kvkeep.session.skims import SCORED_BUDGETS, default_skim, unpinned
from kvkeep.session.state import State
from kvkeep.spans import Span, total, without

# Some heads of a scored cache hold text from dozens of budgets back, so a small one reads at least so many tokens.
FEWEST_SCORED_TOKENS = 8192


def skims_to_pin(shape: Shape, state: State, switch: Switch, skim: int | None) -> list[Span]:
    """Return the spans to skim in a rebuild that brings back pinned text. `skim` is the request's; 0 reads all."""
    if skim is not None:
        return unpinned([(0, max(0, state.read_position - skim))], switch.policy, switch.all_pins) if skim else []
    size = default_skim(shape, switch.policy, switch.pins) or LARGEST
    if isinstance(policy := switch.policy, ScoredPolicy):
        size = max(size, SCORED_BUDGETS * policy.budget, FEWEST_SCORED_TOKENS)
    return _skims(state, switch, size)


def skims_to_switch(shape: Shape, state: State, switch: Switch) -> list[Span] | None:
    """Return the spans to skim in the rebuild that a switch of policy needs, or None if it needs no rebuild.

    The heads of a scored cache hold different tokens, and a positional cache can take over only those that all hold.
    If the new policy would keep more than those, that text is read again.
    """
    policy, cache = switch.policy, state.cache
    if not cache or not cache.evicted or not isinstance(cache.policy, ScoredPolicy) or isinstance(policy, ScoredPolicy):
        return None
    if not without(_newest(state, policy.recall_window or LARGEST), state.held()):
        return None
    return _skims(state, switch, default_skim(shape, policy, switch.all_pins) or LARGEST)


def _skims(state: State, switch: Switch, size: int) -> list[Span]:
    return unpinned(without([(0, state.read_position)], _newest(state, size)), switch.policy, switch.all_pins)


def _newest(state: State, size: int) -> list[Span]:
    """Return the newest `size` tokens that the session has read, and that its client has not trimmed."""
    places, trimmed = state.transcript.places, state.trimmed
    trimmed_span = (places[trimmed.start].start, places[trimmed.stop].start) if trimmed else (0, 0)
    newest = list[Span]()
    for start, end in reversed(without([(0, state.read_position)], [*state.log.skims(), trimmed_span])):
        newest.append((max(start, end - size), end))
        if not (size := size - total(newest[-1:])):
            break
    return newest
