"""Drafts a turn whose request has the whole history.

If a cache is at hand from where the history parts from the session, the turn goes on from there. Otherwise it starts
the stream anew, and skimming bounds what it has to read.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from kvkeep.conversation.draft import Draft, ends_in_started_reply, last_question
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import opening_length
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.skimming import skim_size
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.trimming import has_let_go
from kvkeep.engine.prefix import common_start
from kvkeep.engine.reader import Reader, Snapshot
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep.policies.base import Policy
from kvkeep.spans import total

NOTE_DEPTH = 12  # a note that moves along with the chat's end is looked for among this many of the last messages


class Bookmark(NamedTuple):
    """How far a cache that is not in memory, such as a stored one, has read its log."""

    position: int
    applied: int


def keeps_policy(toolkit: Toolkit, state: ConversationState, request: Generate) -> bool:
    """Whether a history asks for the policy that the session has."""
    if not state.cache:
        return False
    try:
        policy = toolkit.next_policy(request.policies, state, state.opening, is_history=True)
        return policy.resolve(toolkit.model.shape.context, has_shares=bool(state.log.shares)) == state.cache.policy
    except InputError:
        return False


@dataclass
class Resending:
    toolkit: Toolkit
    state: ConversationState
    session: Session
    request: Generate
    stored: Bookmark | None

    def draft(self, history: History) -> Draft:
        if keeps_policy(self.toolkit, self.state, self.request) and (draft := self._going_on(history)):
            return draft
        # Trimmed messages are carried along only for recall.
        may_recall = history.is_named and self._policy().limit is not None
        return self._from_message(history if may_recall else history.as_sent(), known=0)

    def _going_on(self, history: History) -> Draft | None:
        state, transcript = self.state, self.state.transcript
        shared = common_start(transcript.fingerprints, history.fingerprints)
        has_untrimmed = history.trimmed.stop < state.trimmed.stop
        if has_untrimmed or shared < history.trimmed.stop or (history.trimmed and not self._skim()):
            return None
        if shared == len(transcript) == len(history.messages) and self._can_extend_reply(history):
            draft = self._with_trimmed(Draft(state.size.tokens, [], shared - 1), history)
            return draft if self._is_near(history, draft.kept_tokens, 0) else None
        known = transcript.through_last_reply(min(shared, len(history.messages) - self._is_started(history)))
        parting = transcript.places[shared].start if shared < len(transcript) else state.size.tokens
        if not self._is_near(history, parting, None):
            return None
        draft = self._from_message(history, known)
        assert draft.rendered
        if not known and draft.rendered.first != state.first:
            return None
        # Read the question again, so that recalled text can go before it, unless the checkpoint comes after it.
        read_anew = max(draft.start_of(draft.question), draft.start_of(draft.unsettled))
        limit = min(draft.start_of(shared - known), read_anew, state.size.tokens)
        same = common_start(state.log.tokens[draft.kept_tokens : limit], draft.prompt)
        draft = replace(draft, kept_tokens=draft.kept_tokens + same, prompt=draft.prompt[same:])
        earlier_new = draft.start_of(draft.question) - draft.kept_tokens
        return draft if self._is_near(history, draft.kept_tokens, earlier_new) else None

    def _is_near(self, history: History, position: int, earlier_new: int | None) -> bool:
        """Whether going on from `position`, and reading so many tokens before the question, stays within the skim.

        With `earlier_new=None`, check only that a usable cache exists at or before `position`.
        """
        state, log, skim = self.state, self.state.log, self._skim()
        is_edit = position < state.read_position
        events = log.size_at(position).events if is_edit else state.size.events
        starts: list[Reader | Snapshot | Bookmark | None] = [self.session.reader, self.session.resume]
        starts += [self.session.checkpoint, self.stored]
        usable = [each for each in starts if each and each.position <= position and each.applied <= events]
        start = max(
            (each for each in usable if log.last_rebuild(each.applied) is None),
            key=lambda each: each.position,
            default=None,
        )
        if is_edit and (start is None or log.skims(start.applied if skim else None)):
            return False
        in_memory = None if isinstance(start, Bookmark) else start
        if (is_edit and history.trimmed and not in_memory) or not has_let_go(state, history, in_memory):
            return False
        if earlier_new is None or not skim:
            return True
        to_replay = position - start.position if start else position - total(log.skims())
        return to_replay <= log.unread_at(position) or to_replay + earlier_new <= skim

    def _policy(self) -> Policy:
        """The request's, resolved without regard to the system message's length."""
        return self.toolkit.choose_policy(self.request.policies)

    def _skim(self) -> int:
        assert self.state.cache
        return skim_size(self.toolkit, self.request, self.state.cache.policy, self.state.cache.pins)

    def _is_started(self, history: History) -> bool:
        return ends_in_started_reply(history.messages, self.request.continue_final_message)

    def _can_extend_reply(self, history: History) -> bool:
        """Whether the stream ends with just the text of the reply that the history asks to continue."""
        state, model = self.state, self.toolkit.model
        tokens = state.log.tokens[state.transcript.places[-1].content_start : state.size.tokens]
        is_open = self._is_started(history) and not model.end_tokens & set(tokens[-1:])
        return is_open and model.tokenizer.decode(tokens) == history.messages[-1].content

    def _from_message(self, history: History, known: int) -> Draft:
        """Keep the first `known` messages, and render the others."""
        state, is_started = self.state, self._is_started(history)
        start = state.transcript.places[known - 1].end if known else 0
        after, messages = state.log.tokens[start - 1] if start else None, history.messages[known:]
        kwargs = self.toolkit.template_kwargs(self.request, history.messages)
        if not history.trimmed and 0 in (self.request.skim, self.toolkit.skim if self.request.skim is None else None):
            # As a new session would have it.
            rendered = self.toolkit.render(messages, after, "assistant", is_started, kwargs)
        else:
            rendered = self.toolkit.render_beside(history, known, state, after, is_started, kwargs)
        started = messages.pop() if is_started else None
        notes = [index - known for index in self._notes(history) if known <= index < known + len(messages)]
        question = last_question(messages, notes)
        # Where a note follows the question, the next turn parts from this one only there.
        asked = len(messages) if question is None else question
        unsettled = min([*notes, asked] if self._policy().recall_tokens or not notes else notes)
        draft = Draft(start, rendered.tokens, known, messages, rendered.shifted(start), started, 0, question, unsettled)
        return self._with_trimmed(draft, history)

    def _notes(self, history: History) -> list[int]:
        """The recent messages that the client is likely to move: system messages, and one that it has just moved."""
        theirs, own = self.state.transcript.fingerprints, history.fingerprints
        shared, moved = common_start(theirs, own), None
        if shared < len(theirs) and (shared + 1 == len(theirs) or theirs[shared + 1] in own[shared : shared + 1]):
            moved = theirs[shared]  # the first message to differ was taken out of its place
        recent = range(max(opening_length(history.messages), len(own) - NOTE_DEPTH), len(own))
        return [at for at in recent if history.messages[at].role == "system" or (at > shared and own[at] == moved)]

    def _with_trimmed(self, draft: Draft, history: History) -> Draft:
        def start_of(index: int) -> int:
            is_kept = index < draft.kept_messages or not draft.rendered
            return self.state.transcript.places[index].start if is_kept else draft.start_of(index - draft.kept_messages)

        if not history.trimmed:
            return draft
        span = start_of(history.trimmed.start), start_of(history.trimmed.stop)
        return replace(draft, trimmed=history.trimmed, trimmed_span=span)
