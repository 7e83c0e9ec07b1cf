"""Drafts a turn that adds to its session: a plain prompt, or new messages."""

from kvkeep.conversation.draft import Draft, ends_in_started_reply, last_question
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.prefix import common_start


def draft_addition(toolkit: Toolkit, state: ConversationState, request: Generate) -> Draft:
    transcript, position = state.transcript, state.size.tokens
    is_started = ends_in_started_reply(request.messages or (), request.continue_final_message)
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
    added = [each._replace(pin=True) if request.pin else each for each in request.messages or ()]
    messages = [*transcript.messages[known:], *added]
    start = 0 if is_opening else transcript.end if transcript else position
    role = transcript.messages[known - 1].role if known else "assistant"
    after = state.log.tokens[start - 1] if start else None
    kwargs = toolkit.template_kwargs(request, transcript.messages or messages)
    rendered = toolkit.render(messages, after, role, is_started, kwargs).shifted(start)
    common = start + common_start(state.log.tokens[start:position], rendered.tokens)
    replies = bool(text or request.max_tokens)
    if request.messages is None and replies:
        return Draft(common, [*rendered.tokens[common - start :], *text], known, messages, rendered)

    # The stream may end in the header of a reply that was never made. It is taken back, which is free while unread.
    first_new = [*rendered.places, rendered.reply][len(transcript) - known].start
    kept = min(common, first_new, max(transcript.end if transcript else position, state.read_position))
    started = messages.pop() if is_started else None
    content_end = rendered.places[-1].end if messages else start
    unread = 0 if replies or started else start + len(rendered.tokens) - max(kept, content_end)
    question = last_question(messages) if added else None
    return Draft(kept, rendered.tokens[kept - start :], known, messages, rendered, started, unread, question)
