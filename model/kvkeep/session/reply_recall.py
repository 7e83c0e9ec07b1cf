"""Connects recall in mid-reply to a running turn's log."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, Recall
from kvkeep.engine.plan import ReplyRecall, pinned_beside
from kvkeep.recall.in_reply import ReplyRecaller, Sources
from kvkeep.session.recall import held_after
from kvkeep.spans import Span, merged, total
from kvkeep.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ReplyRecallPlan:
    """The inputs of recall in mid-reply. Calling it begins one reply's recall, so that a plan can run many times."""

    vocabulary: Vocabulary
    log: Log  # with the prompt
    cache: CacheState | None  # before the prompt, if that is known
    skims: Sequence[Span]  # of this turn
    sources: Sources

    def __call__(self) -> ReplyRecall:
        switch = self.log.switch_before(len(self.log.events))
        policy = switch.policy
        window = policy.recall_window - pinned_beside(policy, switch.all_pins)
        recaller, spent = ReplyRecaller(self.vocabulary, self.sources, policy.recall_tokens, window), 0

        def after(log: Log) -> Recall | None:
            nonlocal spent
            allowed = policy.most_recalled_in_reply(len(log.tokens) - len(self.log.tokens)) - spent
            found = recaller.after(
                log.tokens, lambda: merged([*held_after(log, self.cache, self.skims), *recalled_within(log, window)])
            )
            if not found or len(found[1]) > allowed:
                return None
            spent += len(found[1])
            return Recall(len(log.tokens) - 1, tuple(found[0]), tuple(found[1]))

        return after


def recalled_within(log: Log, window: int) -> list[Span]:
    """Return the spans whose recalled copies are among the last `window` tokens that are read for this log."""
    found, later = [], 0
    for event in reversed(log.events):
        room = window - later - (len(log.tokens) - event.at)
        if room <= 0 or event.kind == "rebuild":
            break
        if isinstance(event, Recall):
            later += len(event.tokens)
            lost = min(len(event.tokens) - room, total(event.spans))  # the copy's first tokens leave the window first
            for start, stop in event.spans:
                found.append((start + max(0, lost), stop))
                lost -= stop - start
    return merged(found)
