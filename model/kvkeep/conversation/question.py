"""The open question: the user's message that a turn is answering, however many tool calls that takes.

The question is pinned until the next one, so that it outlasts what follows it. It is also recall's query.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.messages import Message
from kvkeep.conversation.recall.ranking import REQUEST
from kvkeep.conversation.recall.recaller import Query
from kvkeep.conversation.recall.terms import asks
from kvkeep.conversation.state import ConversationState
from kvkeep.spans import Span, merged, total
from kvkeep.text.vocabulary import Vocabulary

LONGEST_LINE = 256  # tokens. A longer first or last line is text to work on, and only its outer sentence counts.
SENTENCE_ENDS = (".", "!", ":", "\u3002")


class Line(NamedTuple):
    span: Span
    tokens: Sequence[int]
    text: str


@dataclass(frozen=True)
class Question:
    """A long message is mostly pasted text, and what the user wants stands in its first line or its last."""

    whole: Span  # with the template's tokens around it
    content: Line  # of its last message; only the start, if that is long
    first_line: Line
    last_line: Line
    is_new: bool  # no tool has been called for it yet
    prompt_end: int  # of the content of the prompt's last message

    def pins(self, room: int, is_task: bool) -> list[Span]:
        """All of the question if it fits in `room` tokens. Else its outer lines, and of a task as much more as fits."""
        (start, end), last_start = self.whole, self.last_line.span[0]
        if end - start <= room:
            return [self.whole]
        tail = (max(last_start, end - room // 2), end)
        head_end = start + room - total([tail])
        if not is_task:
            head_end = min(head_end, self.first_line.span[1]) if self.first_line.tokens else start
        return merged([(start, head_end), tail])

    def query(self, earliest: int) -> Query:
        """What to search for, and where to read what is found.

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
        """The outer line that is most like a question. Of two that are alike, the last."""
        return max(self.last_line, self.first_line, key=lambda line: (asks(line.text), bool(REQUEST.search(line.text))))


def find_question(vocabulary: Vocabulary, state: ConversationState, draft: Draft) -> Question | None:
    """None if the chat has no message of the user's."""
    messages = [*state.transcript.messages[: draft.kept_messages], *draft.messages]
    places = [*state.transcript.places[: draft.kept_messages], *draft.places]
    newest = len(messages) - 1 if draft.question is None else draft.kept_messages + draft.question
    if not draft.rendered or (index := _asked_at(messages, newest)) is None:
        return None

    def line(start: int, end: int) -> Line:
        tokens = draft.tokens_at(state.log, start, end)
        return Line((start, end), tokens, vocabulary.tokenizer.decode(tokens))

    # A question may be a message of its own, before the one with the text that it is about.
    before = messages[index - 1] if index else None
    opening = index - bool(
        before and before.role == "user" and asks(before.content) and not asks(messages[index].content)
    )
    head, tail = places[opening].content, places[index].content
    first_pieces = vocabulary.pieces(line(head.start, min(head.stop, head.start + LONGEST_LINE)).tokens)
    last_pieces = vocabulary.pieces(line(max(tail.start, tail.stop - LONGEST_LINE), tail.stop).tokens)
    following = places[index + 1].start if index + 1 < len(places) else draft.rendered.reply.start
    is_new = index == newest and draft.question is not None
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
    """The index of the user's last message up to `newest`. A reminder that follows a tool's result does not count."""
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
