"""Works out how a request's text joins the stream: what is kept, which tokens are new, and which messages they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvkeep.conversation.history import History, common_start
from kvkeep.conversation.messages import Message
from kvkeep.conversation.rendering.renderer import Rendered
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.transcript import Place
from kvkeep.engine.log import RoleStart


@dataclass(frozen=True)
class Draft:
    """The stream will be its first `kept_tokens`, followed by `prompt`. Positions are those of that stream."""

    kept_tokens: int
    prompt: list[int]
    kept_messages: int
    # The messages after those, if the template was used. `rendered` begins at position `rendered_at`.
    messages: Sequence[Message] = field(default_factory=list)
    rendered: Rendered | None = None
    rendered_at: int = 0
    unread: int = 0  # see `TurnRequest.unread`

    @property
    def places(self) -> list[Place]:
        return [place.shifted(self.rendered_at) for place in self.rendered.places] if self.rendered else []

    @property
    def reply_place(self) -> Place:
        """Where the reply begins. It has no tokens yet."""
        assert self.rendered
        end = len(self.rendered.tokens)
        return Place(self.rendered.reply_start, end, end).shifted(self.rendered_at)

    def last_question_start(self) -> int:
        """The position of the last user message, from which a client is likeliest to try again."""
        pairs = zip(reversed(self.messages), reversed(self.places), strict=True)
        return next((place.start for message, place in pairs if message.role == "user"), self.reply_place.start)

    def roles(self) -> list[RoleStart]:
        if not self.rendered:
            return []
        starts = [RoleStart(place.start, each.role) for each, place in zip(self.messages, self.places, strict=True)]
        starts.append(RoleStart(self.reply_place.start, "assistant"))
        if self.rendered_at == 0 < starts[0].at:
            starts.insert(0, RoleStart(0, "system"))  # the template's own system message
        return [start for start in starts if start.at >= self.kept_tokens]


def draft_turn(toolkit: Toolkit, state: ConversationState, request: Generate) -> Draft:
    transcript, position = state.transcript, state.size.tokens
    if request.history:
        return _draft_history(toolkit, state, request.history)
    text = toolkit.tokenize(request.prompt, opening=not position)
    reply_is_open = not transcript or (transcript.messages[-1].role == "assistant" and transcript.end == position)
    if request.messages is None and reply_is_open:
        return Draft(position, text, max(0, len(transcript) - 1))  # the reply, if there is one, will grow

    # Some templates put the system message inside the first user message, so until that comes all is rendered anew.
    is_opening = (
        bool(transcript)
        and not transcript.places[0].start
        and all(each.role == "system" for each in transcript.messages)
    )
    known = 0 if is_opening else len(transcript)
    messages = [*transcript.messages[known:], *(request.messages or ())]
    start = 0 if is_opening else transcript.end if transcript else position
    role = transcript.messages[known - 1].role if known else "assistant"
    rendered = toolkit.render(messages, state.log.tokens[start - 1] if start else None, role)
    common = start + common_start(state.log.tokens[start:position], rendered.tokens)
    replies = bool(text or request.max_tokens)
    if request.messages is None and replies:
        return Draft(common, [*rendered.tokens[common - start :], *text], known, messages, rendered, start)

    # The stream may end in the header of a reply that was never made. It is taken back, which is free while unread.
    new = len(transcript) - known
    first_new = rendered.places[new].start if new < len(messages) else rendered.reply_start
    kept = min(common, start + first_new, max(transcript.end if transcript else position, state.read_position))
    content_end = start + (rendered.places[-1].end if messages else 0)
    unread = 0 if replies else start + len(rendered.tokens) - max(kept, content_end)
    return Draft(kept, rendered.tokens[kept - start :], known, messages, rendered, start, unread)


def _draft_history(toolkit: Toolkit, state: ConversationState, history: History) -> Draft:
    """Keep the stream as far as it agrees with the history, and render the rest."""
    shared = common_start(state.transcript.fingerprints, history.fingerprints)
    known = state.transcript.through_last_reply(shared)
    start, messages = state.transcript.places[known - 1].end if known else 0, history.messages[known:]
    rendered = toolkit.render(messages, state.log.tokens[start - 1] if start else None)
    draft = Draft(start, rendered.tokens, known, messages, rendered, start)
    if not known and rendered.first != state.first:
        return draft
    # The last question is always read anew, since text may be recalled for it.
    differs_at = draft.places[shared - known].start if shared < len(history.messages) else draft.reply_place.start
    limit = min(differs_at, draft.last_question_start(), state.size.tokens)
    kept = start + common_start(state.log.tokens[start:limit], rendered.tokens)
    return Draft(kept, rendered.tokens[kept - start :], known, messages, rendered, start)
