"""Decides whether a turn searches for evicted text, how much it may read again, and what the cache will still hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from kvkeep.chat.history import History
from kvkeep.chat.transcript import Transcript
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, Recall, Skim
from kvkeep.engine.plan import pinned_beside
from kvkeep.policies.base import ScoredPolicy
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.recaller import Lookup, Query, Recaller
from kvkeep.session.question import Question
from kvkeep.session.requests import Generate
from kvkeep.session.splice import Splice
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import Span, common, merged, total, without


@dataclass(frozen=True)
class RecallPlan:
    """The inputs of the recall search that must be done before a turn runs."""

    log: Log  # with the prompt
    transcript: Transcript
    cache: CacheState | None  # before the prompt, if that is known
    skims: Sequence[Span]  # of this turn
    query: Query
    barred: Sequence[Span]
    room: int  # the most tokens to read again. With 0, the search serves only recall in mid-reply.
    copies: Sequence[Span]  # spans that earlier steps of the same tool loop recalled, and that are still in the cache

    def search(self, recaller: Recaller, index: Index) -> tuple[Lookup, Recall | None]:
        corpus = Corpus(self.log.tokens[: self.query.at], self.transcript.messages, self.transcript.places)
        found = recaller.look_up(index, corpus, self.query.text, self.barred)
        if not self.room:
            return found, None

        def held(recalled: int) -> list[Span]:
            return merged([*held_after(self.log, self.cache, self.skims, recalled), *self.copies])

        spans, tokens = recaller.choose(found, corpus, self.query, self.barred, self.room, held)
        return found, Recall(self.query.at, tuple(spans), tuple(tokens)) if spans else None


def plan_recall(
    toolkit: Toolkit,
    request: Generate,
    splice: Splice,
    question: Question | None,
    state: State,
    cache: CacheState | None,
    skims: Sequence[Span],
) -> RecallPlan | None:
    """Plan the recall search for a turn whose log and messages are in `state`. Returns None if recall cannot help."""
    log, end, switch = state.log, splice.end, state.log.switch_before(len(state.log.events))
    policy = switch.policy
    # An earlier turn may have read the question, and recalled for it, without replying.
    only_replies = question and not splice.prompt and request.generation.max_tokens
    may_recall = request.may_recall and policy.recall_tokens and (splice.prompt or only_replies)
    if not may_recall or held_after(log, cache, skims) == [(0, end)]:
        return None
    if question and only_replies:
        recent = takewhile(lambda event: event.at >= question.whole[0], reversed(log.events))
        copies = [span for event in recent if isinstance(event, Recall) for span in event.spans]
        query = Query(question.query(earliest=0).text, question.content.span[0])
        return RecallPlan(log, state.transcript, cache, skims, query, out_of_reach(request, splice), 0, copies)
    if request.has_messages:
        is_replied = splice.started or not splice.messages or splice.messages[-1].role == "assistant"
        if not question or (is_replied and splice.question is None):
            return None
        longest = policy.recall_window - pinned_beside(policy, switch.pins) - policy.recall_tokens
        query = question.query(earliest=end - longest)
    elif max(splice.prompt) < toolkit.model.tokenizer.size:
        query = Query(toolkit.model.tokenizer.decode(splice.prompt), splice.kept_tokens, is_in_chat=False)
    else:
        return None  # the prompt has a token that stands for no text
    # Text that would leave the window again before the prompt's end is not worth reading.
    window = policy.recall_window - pinned_beside(policy, without(switch.all_pins, [(query.at, end)]))
    room = min(policy.recall_tokens, window - (end - query.at))
    earliest = max([splice.kept_tokens, *(stop for _, stop in skims)])
    is_within_pinned = any(start < query.at < stop for start, stop in policy.pinned)
    if room < toolkit.recaller.least_room or query.at < earliest or is_within_pinned:
        return None
    barred = [query.span, *out_of_reach(request, splice)]
    since = max(query.span[1], end + room - window) if query.repeated else end
    recent = takewhile(lambda event: event.at >= since, reversed(log.events))
    copies = [span for event in recent if isinstance(event, Recall) for span in event.spans]
    return RecallPlan(log, state.transcript, cache, skims, query, barred, room, copies)


def out_of_reach(request: Generate, splice: Splice) -> list[Span]:
    """Return the spans that must not be recalled: what a client has trimmed, unless it names its chat."""
    return [] if isinstance(request.input, History) and request.input.is_named else [splice.trimmed_span]


def held_after(log: Log, cache: CacheState | None, skims: Sequence[Span], recalled: int = 0) -> list[Span]:
    """Predict the positions that the cache will hold once it has read the log and `recalled` recalled tokens.

    `cache` describes the cache before the log's last turn, and `skims` are that turn's. The policy must be one that
    evicts. The result is exact for a positional policy. For a scored policy it is an estimate: what every head holds
    now, or only the newest text if reading the prompt causes evictions.
    """
    switch, end, skimmed = log.switch_before(len(log.events)), len(log.tokens), list(skims)
    policy, pins = switch.policy, switch.all_pins
    # The newest token read is always held, and everything after it is still to be read.
    alive = [*cache.kept, (cache.kept[-1][1], end)] if cache and cache.kept else [(0, end)]
    window_start = end + recalled - policy.recall_window
    # Text recalled in earlier turns takes up room in the window too, so the window starts later in the stream.
    # Skimmed text takes up none.
    for event in reversed(log.events):
        if (event.end if isinstance(event, Skim) else event.at) <= window_start or event.kind == "rebuild":
            break
        if isinstance(event, Recall):
            window_start = min(event.at, window_start + len(event.tokens))
        elif isinstance(event, Skim):
            window_start -= event.end - event.at
            skimmed.append(event.span)
    # Pins from before the window take their room from it, which may bring more pins to lie before it.
    for start, stop in without(pins, policy.pinned):
        window_start += stop - start if start < window_start else 0
    safe = [*policy.pinned, *pins, (window_start, end)]
    used = (cache.context_used + end - cache.position if cache else end) - total(skims)
    if isinstance(policy, ScoredPolicy) and used + recalled <= policy.limit:
        safe = [(0, end)]
    return without(common(alive, safe), skimmed)
