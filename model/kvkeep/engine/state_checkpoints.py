"""State checkpoints: copies of a session's fixed state, and the choice of the positions at which to keep them.

K/V that has not been evicted can be cut back to any position, but fixed state cannot. So a turn on an edited log cuts
the K/V back to the last state checkpoint before the edit, and reads on from there. docs/histories.md has the bounds.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from kvkeep.backends.base import Floats
from kvkeep.backends.matrices import Bytes
from kvkeep.engine.log import Log

# Checkpoints are taken at the multiples of SPACING. One at an odd multiple of n is dropped once LIFETIME * n tokens
# follow it. That leaves a gap of 2n, with at least 8n tokens after it.
SPACING, LIFETIME = 512, 9
FINE_SPACING, FINE_CHECKPOINTS = 64, 3  # at the prompt's end
MOST_LIKELY_EDITS = 6
# A message's start is served by a checkpoint up to NEAR tokens before it. A new one is taken LEAD tokens before it,
# since the tokens that close the earlier message may change too.
NEAR, LEAD = 32, 8
RECENT_MESSAGES, NOTE_DEPTH = 4, 12


class StateCheckpoint(NamedTuple):
    """The fixed state and the last hidden state at one position.

    With the K/V, that is all a reader needs to resume there. It is immutable, so snapshots share it.
    """

    state: Bytes  # from `FixedState.save`
    hidden: Floats


class Choice(NamedTuple):
    kept: list[int]  # the positions whose checkpoints stay. The most useful is first.
    next_due: int | None  # the position at which to take the next one


class CheckpointRule:
    """Chooses the positions of one turn's state checkpoints. It never touches a model or cache."""

    def __init__(self, log: Log, unsettled_from: int | None = None) -> None:
        """Find the likely edit positions in `log`, which ends with the turn's prompt.

        `unsettled_from` is a position from which the next request is likely to change the log.
        """
        self._prompt_end, self.plain_end = len(log.tokens), log.plain_end()
        self._likely_edits = [at for at in _likely_edits(log, unsettled_from) if NEAR < at <= self.plain_end + NEAR]

    def most_wanted(self, end: int) -> int:
        """Return an upper bound on the number of checkpoints kept at once, until the stream has `end` tokens."""
        fine = [at for at in self._fine_positions() if at <= self.plain_end]
        return min(len(set(self._likely_edits)), MOST_LIKELY_EDITS) + len(fine) + most_spaced(min(end, self.plain_end))

    def choose(self, position: int, existing: Collection[int], most: int) -> Choice:
        """Return which `existing` checkpoints to keep, and where to take the next one.

        The reader is at `position`, and has memory for `most` checkpoints.
        """

        def can_be_had(at: int) -> bool:
            return at <= self.plain_end and (at > position or at in existing)

        near_edits: dict[int, None] = {}
        for edit in self._likely_edits:
            serving = (at for at in (*existing, *near_edits) if edit - NEAR <= at <= edit)
            if can_be_had(at := min(serving, default=edit - LEAD)) and len(near_edits) < MOST_LIKELY_EDITS:
                near_edits[at] = None
        end = max(position, self._prompt_end)
        ranked = dict.fromkeys([*near_edits, *spaced_positions(min(end, self.plain_end)), *self._fine_positions()])
        wanted, in_reply = list(filter(can_be_had, ranked))[:most], end - end % SPACING + SPACING
        coming = [at for at in (*wanted, in_reply) if most and position < at <= self.plain_end]
        return Choice([at for at in wanted if at <= position], min(coming, default=None))

    def _fine_positions(self) -> range:
        last = (self._prompt_end - 1) // FINE_SPACING * FINE_SPACING
        return range(last, 0, -FINE_SPACING)[:FINE_CHECKPOINTS]


def spaced_positions(end: int) -> list[int]:
    """Return the multiples of SPACING that keep their checkpoints in a stream of `end` tokens.

    Those that are nearest the end of their lifetime come last.
    """
    ages: dict[int, float] = {}
    for step in _steps(end):
        odd_multiples = range(step, end + 1, 2 * step)[-LIFETIME:]
        ages |= {at: (end - at) / step for at in odd_multiples if end - at < LIFETIME * step}
    return sorted(ages, key=ages.__getitem__)


def most_spaced(end: int) -> int:
    """Return an upper bound on the number of `spaced_positions`, in a stream of up to `end` tokens."""
    return sum(min(len(range(step, end + 1, 2 * step)), -(-LIFETIME // 2)) for step in _steps(end))


def _steps(end: int) -> Iterator[int]:
    return (SPACING << doublings for doublings in range((end // SPACING).bit_length()))


def _likely_edits(log: Log, unsettled_from: int | None) -> list[int]:
    """Return the positions from which the next requests are likely to differ from this log, likeliest first."""
    roles = log.roles
    newest = [role.at for role in reversed(roles[-RECENT_MESSAGES:])]
    opening_end = next((role.at for role in roles if role.role != "system"), 0)  # other chats begin the same way
    notes = [role.at for role in roles[-NOTE_DEPTH:] if role.role == "system" and role.at > opening_end]
    # When the next question comes, a template may drop the thoughts of all the replies since the last one.
    question = next((index for index in reversed(range(len(roles))) if roles[index].role == "user"), len(roles))
    first_reply = [role.at for role in roles[question + 1 : question + 2]]
    return [*newest[:2], unsettled_from or 0, *notes[-1:], opening_end, *first_reply, *newest[2:]]
