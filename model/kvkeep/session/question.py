"""The open question: the user's message that a turn is answering, however many tool calls that takes.

The question is pinned until the next one, so that it outlasts what follows it. It is also recall's query.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeep.backends.shape import Shape
from kvkeep.chat.messages import Message
from kvkeep.engine.plan import pinned_beside, restart_room
from kvkeep.policies.base import Policy, PositionalPolicy
from kvkeep.recall.ranking import REQUEST
from kvkeep.recall.recaller import Query
from kvkeep.recall.terms import asks
from kvkeep.session.requests import DEFAULT_REPLY_TOKENS, Generate
from kvkeep.session.splice import Splice
from kvkeep.session.state import State
from kvkeep.spans import Span, common, merged, total, without
from kvkeep.text.vocabulary import Vocabulary

QUESTION_SHARE, TASK_SHARE = 1 / 2, 7 / 8  # of the room for pins
LONGEST_LINE = 256  # tokens. A longer first or last line is text to work on, and only its outer sentence counts.
SENTENCE_ENDS = (".", "!", ":", "\u3002")
REMINDER_END = re.compile(r"</[\w-]*reminder>\s*$")


class Line(NamedTuple):
    """A stretch of a message, with its positions, tokens and text."""

    span: Span
    tokens: Sequence[int]
    text: str


@dataclass(frozen=True)
class Question:
    """The open question, with its first and last lines.

    A long message is mostly pasted text, and what the user asks is in its first or last line.
    """

    whole: Span  # with the template's tokens around it
    content: Line  # of its last message; only the start, if that is long
    first_line: Line
    last_line: Line
    is_new: bool  # no tool has been called for it yet
    prompt_end: int  # of the content of the prompt's last message

    @property
    def has_reminder(self) -> bool:
        """Whether it ends in an agent's reminder, which the agent is likely to drop once the next question comes."""
        return bool(REMINDER_END.search(self.last_line.text))

    def pins(self, room: int, is_task: bool) -> list[Span]:
        """Return the spans of the question to pin, at most `room` tokens in all.

        That is the whole question if it fits, and otherwise its first and last lines. With `is_task`, the first span
        extends past the first line to fill the room.
        """
        (start, end), last_start = self.whole, self.last_line.span[0]
        if end - start <= room:
            return [self.whole]
        tail = (max(last_start, end - room // 2), end)
        head_end = start + room - total([tail])
        if not is_task:
            head_end = min(head_end, self.first_line.span[1]) if self.first_line.tokens else start
        return merged([(start, head_end), tail])

    def query(self, earliest: int) -> Query:
        """Return recall's query for this question: what to search for, and where to read the results.

        Recalled text goes right before the question if it can, but never before `earliest`, or it would be evicted
        again before the reply begins. Otherwise it goes at the prompt's end, and the question is repeated after it.
        """
        if not self.is_new:
            line = self.content if len(self.content.tokens) <= LONGEST_LINE else self._asking_line()
        elif self.first_line.span[0] < self.content.span[0]:  # it is a message of its own, before the text
            line = self.first_line
        elif self.content.span[0] >= earliest:
            return Query(self.content.text, self.content.span[0])
        elif (line := self._asking_line()).span[0] >= earliest:
            return Query(line.text, line.span[0])
        return Query(line.text, self.prompt_end, line.span, line.tokens)

    def _asking_line(self) -> Line:
        """Return whichever of the first and last lines looks more like a question. The last wins a tie."""
        return max(self.last_line, self.first_line, key=lambda line: (asks(line.text), bool(REQUEST.search(line.text))))


def find_question(vocabulary: Vocabulary, state: State, splice: Splice) -> Question | None:
    """Find the open question in the stream after this splice. Returns None if there is no user message to answer."""
    messages = [*state.transcript.messages[: splice.kept_messages], *splice.messages]
    places = [*state.transcript.places[: splice.kept_messages], *splice.places]
    newest = len(messages) - 1 if splice.question is None else splice.kept_messages + splice.question
    if not splice.rendered or (index := _asked_at(messages, newest)) is None:
        return None

    def line(start: int, end: int) -> Line:
        tokens = splice.tokens_at(state.log, start, end)
        return Line((start, end), tokens, vocabulary.tokenizer.decode(tokens))

    # A question may be a message of its own, before the one with the text that it is about.
    before = messages[index - 1] if index else None
    opening = index - bool(
        before and before.role == "user" and asks(before.content) and not asks(messages[index].content)
    )
    head, tail = places[opening].content, places[index].content
    first_pieces = vocabulary.pieces(line(head.start, min(head.stop, head.start + LONGEST_LINE)).tokens)
    last_pieces = vocabulary.pieces(line(max(tail.start, tail.stop - LONGEST_LINE), tail.stop).tokens)
    following = places[index + 1].start if index + 1 < len(places) else splice.rendered.reply.start
    is_new = index == newest and splice.question is not None
    return Question(
        whole=(places[opening].start, following),
        content=line(tail.start, tail.stop if is_new else min(tail.stop, tail.start + LONGEST_LINE + 1)),
        first_line=line(
            head.start,
            head.start + _first_line_length(first_pieces, is_whole=len(head) < LONGEST_LINE and opening < index),
        ),
        last_line=line(tail.stop - _last_line_length(last_pieces), tail.stop),
        is_new=is_new,
        prompt_end=places[-1].end,
    )


def _first_line_length(pieces: Sequence[str], is_whole: bool) -> int:
    """Count the tokens up to the first line break or question mark, or else up to the end of the first sentence."""
    counted = list(enumerate(pieces, 1))
    line_ends = (count for count, piece in counted[1:] if "\n" in piece or asks(piece))
    sentence_ends = (count for count, piece in counted if piece.rstrip().endswith(SENTENCE_ENDS))
    return len(pieces) if is_whole else next(line_ends, 0) or next(sentence_ends, 0)


def _last_line_length(pieces: Sequence[str]) -> int:
    """Count the tokens after the last line break. If the line is too long for that, count the last sentence's."""
    spoken = len(pieces) - next((count for count, piece in enumerate(reversed(pieces)) if piece.strip()), 0)
    counted = [(len(pieces) - 1 - at, pieces[at]) for at in reversed(range(spoken - 1))]
    line_starts = (count for count, piece in counted if "\n" in piece)
    sentence_starts = (count for count, piece in counted if piece.rstrip().endswith(SENTENCE_ENDS))
    return next(line_starts, 0) or next(sentence_starts, len(pieces))


def _asked_at(messages: Sequence[Message], newest: int) -> int | None:
    """Return the index of the last user message up to `newest`, or None.

    A reminder that follows a tool's result does not count.
    """
    found = None
    for index in reversed(range(newest + 1)):
        role = messages[index].role
        if found is not None and role == "tool":
            found = None
        elif found is not None and role == "assistant":
            break
        elif found is None and role == "user":
            found = index
            if asks(messages[index].content):
                break
    return found


def question_pins(
    shape: Shape,
    state: State,
    request: Generate,
    splice: Splice,
    question: Question | None,
    policy: Policy,
    pins: Sequence[Span],
    is_task: bool,
) -> tuple[Span, ...]:
    """Return the spans of the open question to pin, in addition to `pins`.

    A question may take half of the room for pins, since the reply needs room too. An agent's task may take nearly all
    of it: an agent that has lost a part of its task cannot do it.
    """
    if request.keep_question is False or policy.limit is None:
        return ()
    room = min(policy.question_room, restart_room(shape, policy))
    room = int(room * (TASK_SHARE if is_task else QUESTION_SHARE)) - pinned_beside(policy, pins)
    held = state.log.question_before(splice.kept_tokens)
    if question is None or not (request.has_messages or held):
        return held if not common(pins, held) and total(held) <= room else ()
    wanted = without(question.pins(max(0, room), is_task), [*pins, splice.trimmed_span])
    is_asked_for = request.keep_question or is_task or not request.has_messages or held == tuple(wanted)
    if not is_asked_for and not _may_evict(state, request, splice, policy, pins, question):
        return ()
    # What the cache has lost already is not brought back.
    return tuple(common(wanted, [*state.held(), (splice.kept_tokens, splice.end)]))


def _may_evict(
    state: State, request: Generate, splice: Splice, policy: Policy, pins: Sequence[Span], question: Question
) -> bool:
    """Whether the turn could evict any of its question. A pin that is not needed would only slow each step."""
    reply_tokens = request.generation.max_tokens or DEFAULT_REPLY_TOKENS  # a later turn may reply
    end = splice.end + policy.recall_tokens + reply_tokens
    window = getattr(policy, "window", 0) - pinned_beside(policy, pins) * isinstance(policy, PositionalPolicy)
    fills_cache = state.has_lost_text or end > max(policy.plain_entries, policy.question_room)
    return fills_cache and end + policy.most_recalled_in_reply(reply_tokens) - question.whole[0] > window
