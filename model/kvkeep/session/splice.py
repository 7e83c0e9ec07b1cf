"""How a request's text joins the stream: what is kept, which tokens are new, and which messages they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvkeep.chat.messages import Message
from kvkeep.chat.rendering.renderer import Rendered
from kvkeep.chat.transcript import Place
from kvkeep.engine.log import Log, RoleStart
from kvkeep.errors import InputError
from kvkeep.spans import Span, common_start


@dataclass(frozen=True)
class Splice:
    """The next stream: the session's first `kept_tokens`, followed by `prompt`. All positions are in that stream."""

    kept_tokens: int
    prompt: Sequence[int]
    kept_messages: int
    # The messages after those, if the template was used, and the reply's beginning if the request gives one.
    messages: Sequence[Message] = field(default_factory=list)
    rendered: Rendered | None = None
    started: Message | None = None
    unread: int = 0  # see `TurnPlan.unread`
    # Indexes into `messages`. The question is the user's newest message, not counting the notes that a client moves
    # along with the chat's end.
    question: int | None = None
    notes: Sequence[int] = ()
    # See `History.trimmed`: the indexes of those messages in the transcript, and their positions.
    trimmed: range = range(0)
    trimmed_span: Span = (0, 0)

    @property
    def end(self) -> int:
        return self.kept_tokens + len(self.prompt)

    @property
    def places(self) -> list[Place]:
        return self.rendered.places if self.rendered else []

    def tokens_at(self, log: Log, start: int, end: int) -> list[int]:
        """Return the tokens from `start` to `end` in the stream after this splice.

        `log` is the session's current log.
        """
        kept = self.kept_tokens
        return [*log.tokens[start : min(end, kept)], *self.prompt[max(0, start - kept) : max(0, end - kept)]]

    def start_of(self, index: int | None) -> int:
        """Return the position at which `messages[index]` starts.

        None, or an index past the last, gives the reply's start. A plain prompt has no messages, and gives its end.
        """
        if not self.rendered:
            return self.end
        return self.rendered.reply.start if index is None or index >= len(self.messages) else self.places[index].start

    def unsettled_from(self, recalls: bool) -> int:
        """Return the position of the first message that the next request is likely to change or move.

        That is the question or the first of the `notes`, whichever comes first. If there are notes, the question counts
        only with `recalls`, since the next turn then needs its place for recalled text.
        """
        asked = len(self.messages) if self.question is None else self.question
        return self.start_of(min([*self.notes, asked] if recalls or not self.notes else self.notes))

    def keeping(self, log: Log, limit: int) -> "Splice":
        """Return an equivalent splice that keeps more of the log, as far as the prompt repeats it, up to `limit`."""
        same = common_start(log.tokens[self.kept_tokens : limit], self.prompt)
        return replace(self, kept_tokens=self.kept_tokens + same, prompt=self.prompt[same:])

    def roles(self) -> list[RoleStart]:
        if not self.rendered:
            return []
        starts = [RoleStart(place.start, each.role) for each, place in zip(self.messages, self.places, strict=True)]
        starts.append(RoleStart(self.rendered.reply.start, "assistant"))
        if self.kept_tokens == 0 < starts[0].at:
            starts.insert(0, RoleStart(0, "system"))  # the template's own system message
        return [start for start in starts if start.at >= self.kept_tokens]


def ends_in_started_reply(messages: Sequence[Message], continue_final_message: bool | None) -> bool:
    """Whether the last message is the start of the reply, which the model should continue.

    By default that is true of a final assistant message, but a second assistant message in a row counts as finished, as
    an agent's report does. If that second one is empty or ends in a colon, like a speaker's name in a group chat, it is
    still continued.
    """
    is_reply = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
    if continue_final_message and not is_reply:
        problem = "continue_final_message needs messages that end with text of the assistant's"
        raise InputError(f"{problem}; add its beginning, or leave the field out", "continue_final_message")
    if is_reply and continue_final_message is None and len(messages) > 1 and messages[-2].role == "assistant":
        return messages[-1].content.rstrip()[-1:] in ("", ":")
    return is_reply and continue_final_message is not False


def last_question(messages: Sequence[Message], notes: Sequence[int] = ()) -> int | None:
    """Return the index of the last user message, or None if there is none after the last reply.

    The messages at the indexes in `notes` count only if there is no other.
    """
    found = []
    for index in reversed(range(len(messages))):
        if messages[index].role == "user":
            found.append(index)
        if messages[index].role == "assistant" or (found and found[-1] not in notes):
            break
    return next((index for index in found if index not in notes), found[0] if found else None)
