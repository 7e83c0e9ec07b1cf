"""Decides whether to move the stamps, such as the time, out of a request's system message. See `chat/stamps.py`."""

from dataclasses import replace

from kvkeep.chat.history import History
from kvkeep.chat.stamps import move_stamps
from kvkeep.session.requests import Generate
from kvkeep.session.skims import reads_afresh, skim_size
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit

FEWEST_SAVED = 1024  # tokens. Where a changed system message costs less, the history is read just as it was sent.


def with_stamps_moved(toolkit: Toolkit, state: State, request: Generate) -> Generate:
    """Return the request with its stamps moved to a note, if they would otherwise force a long re-read of the chat."""
    history, known, first = request.input, state.transcript.messages, state.first or 0
    if not isinstance(history, History) or not state.cache or reads_afresh(toolkit, request):
        return request
    skim = skim_size(toolkit, request, state.cache.policy, state.cache.pins)
    if min(state.position, first + (skim or state.position)) < FEWEST_SAVED:
        return request
    began_anew = state.last_turn is not None and state.last_turn.start < first
    changed_before = began_anew and any(each.role == "assistant" for each in known[:-1])
    if not (moved := move_stamps(history, known, changed_before)):
        return request
    return replace(request, input=moved[0], moved_stamps=moved[1])
