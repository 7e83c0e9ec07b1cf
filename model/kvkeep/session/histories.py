"""Builds the splice for a request that sends its chat's whole history.

If a cache is available at the point where the history diverges from the session, the turn continues from there.
Otherwise it starts a new stream, and skimming bounds what it has to read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvkeep.chat.history import History
from kvkeep.chat.messages import opening_length
from kvkeep.engine.snapshot import Snapshot, best_start
from kvkeep.policies.positional import Full
from kvkeep.session.additions import Splicer
from kvkeep.session.policy_choice import keeps_policy
from kvkeep.session.skims import reads_afresh, skim_size
from kvkeep.session.splice import Splice, ends_in_started_reply, last_question
from kvkeep.session.trimmed import has_let_go
from kvkeep.spans import common_start, total

NOTE_DEPTH = 12  # a note that moves along with the chat's end is looked for among this many of the last messages


@dataclass(frozen=True)
class HistorySplicer(Splicer):
    """Builds the `Splice` for a whole history. `snapshots` are the caches that its turn could start from."""

    snapshots: Sequence[Snapshot | None]

    def splice(self, history: History) -> Splice:
        toolkit, state, request = self.toolkit, self.state, self.request
        keeps_setup = self.setup == state.setup and not self.has_outdated_tools
        if keeps_setup and keeps_policy(toolkit, state, request) and (splice := self._going_on(history)):
            return splice
        # Trimmed messages are carried along only for recall, which a chat must have a name for.
        asked = toolkit.policies.parse(request.policies[0]) if request.policies else toolkit.default_policy
        return self._after(history if history.is_named and not isinstance(asked, Full) else history.as_sent(), 0)

    def _going_on(self, history: History) -> Splice | None:
        state, transcript = self.state, self.state.transcript
        assert state.cache
        shared = common_start(transcript.fingerprints, history.fingerprints)
        has_untrimmed = history.trimmed.stop < state.trimmed.stop
        if has_untrimmed or shared < history.trimmed.stop or (history.trimmed and not self._skim()):
            return None
        if shared == len(transcript) == len(history.messages) and self._can_extend_reply(history):
            splice = self._with_trimmed(Splice(state.position, [], shared - 1), history)
            return splice if self._is_near(history, splice.kept_tokens, 0) else None
        known = transcript.through_last_reply(min(shared, len(history.messages) - self._is_started(history)))
        parting = transcript.places[shared].start if shared < len(transcript) else state.position
        if not self._is_near(history, parting, None):
            return None
        splice = self._after(history, known)
        if not known and splice.rendered and splice.rendered.first != state.first:
            return None
        # Read the question again, so that recalled text can go before it, unless the checkpoint comes after it.
        question = splice.start_of(splice.question)
        read_anew = max(question, splice.unsettled_from(bool(state.cache.policy.recall_tokens)))
        splice = splice.keeping(state.log, min(splice.start_of(shared - known), read_anew))
        return splice if self._is_near(history, splice.kept_tokens, question - splice.kept_tokens) else None

    def _is_near(self, history: History, position: int, earlier_new: int | None) -> bool:
        """Whether the turn can continue the session from `position` without reading more than the skim size.

        That counts the tokens to replay up to `position`, and `earlier_new` new tokens before the question. With
        `earlier_new=None`, check only that a usable cache exists at or before `position`.
        """
        state, skim, is_edit = self.state, self._skim(), position < self.state.read_position
        log = state.log.copy(state.log.size_at(position)) if is_edit else state.log
        start = best_start(log, position, self.snapshots) if log.events else None
        if is_edit and not (start and start.snapshot and not state.log.skims(start.applied if skim else None)):
            return False
        usable = start if start and start.snapshot else None
        if history.trimmed and not has_let_go(self.toolkit.model.shape, state, history, usable, is_edit):
            return False
        if earlier_new is None or not skim:
            return True
        to_replay = position - start.position if start and start.snapshot else position - total(log.skims())
        return to_replay <= log.unread_at(position) or to_replay + earlier_new <= skim

    def _skim(self) -> int:
        assert self.state.cache
        return skim_size(self.toolkit, self.request, self.state.cache.policy, self.state.cache.pins)

    def _is_started(self, history: History) -> bool:
        return ends_in_started_reply(history.messages, self.request.continue_final_message)

    def _can_extend_reply(self, history: History) -> bool:
        """Whether the stream ends with just the text of the reply that the history asks to continue."""
        state, model = self.state, self.toolkit.model
        tokens = state.log.tokens[state.transcript.places[-1].content_start :]
        is_open = self._is_started(history) and not model.end_tokens & set(tokens[-1:])
        return is_open and model.tokenizer.decode(tokens) == history.messages[-1].content

    def _after(self, history: History, known: int) -> Splice:
        """Return a splice that keeps the history's first `known` messages, and renders the rest."""
        reads_all = reads_afresh(self.toolkit, self.request) and not history.trimmed  # so no tokens are copied
        start = self.state.transcript.places[known - 1].end if known else 0
        splice = self.from_message(history, known, start, self._is_started(history), may_copy=not reads_all)
        notes = [index - known for index in self._notes(history) if 0 <= index - known < len(splice.messages)]
        return self._with_trimmed(replace(splice, question=last_question(splice.messages, notes), notes=notes), history)

    def _notes(self, history: History) -> list[int]:
        """Return the indexes of the history's notes: recent messages that the client is likely to move again.

        They are the system messages near the end, and any message that this request has moved.
        """
        theirs, own = self.state.transcript.fingerprints, history.fingerprints
        shared, moved = common_start(theirs, own), None
        if shared < len(theirs) and (shared + 1 == len(theirs) or theirs[shared + 1] in own[shared : shared + 1]):
            moved = theirs[shared]  # the first message to differ was taken out of its place
        recent = range(max(opening_length(history.messages), len(own) - NOTE_DEPTH), len(own))
        notes = [at for at in recent if history.messages[at].role == "system" or (at > shared and own[at] == moved)]
        return sorted({*notes, *self._moved_exchange(history, shared, recent)})

    def _moved_exchange(self, history: History, shared: int, recent: range) -> list[int]:
        """Return the new index of the first changed message, if the client has moved it later along with its reply.

        The result is a list of one index or none. An agent may put its files before each question, followed by a reply
        that it wrote itself. The files may have changed, so the message is recognised by that reply.
        """
        theirs, own, messages = self.state.transcript.fingerprints, history.fingerprints, history.messages
        if not 2 < len(theirs) - shared <= NOTE_DEPTH or theirs[shared + 1] in own[shared : shared + 2]:
            return []
        replies = (at for at in recent if at > shared + 2 and own[at] == theirs[shared + 1])
        return [at - 1 for at in replies if (messages[at - 1].role, messages[at].role) == ("user", "assistant")][-1:]

    def _with_trimmed(self, splice: Splice, history: History) -> Splice:
        def start_of(index: int) -> int:
            is_kept, places = index < splice.kept_messages or not splice.rendered, self.state.transcript.places
            return places[index].start if is_kept else splice.start_of(index - splice.kept_messages)

        span = (start_of(history.trimmed.start), start_of(history.trimmed.stop)) if history.trimmed else (0, 0)
        return replace(splice, trimmed=history.trimmed, trimmed_span=span)
