"""Splices a request's input onto its session. Every message is rendered here, whether it is new or was resent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kvkeep.chat.history import History
from kvkeep.chat.messages import Message, Setup
from kvkeep.chat.rendering.renderer import EARLIER_MESSAGES
from kvkeep.chat.rendering.shared_runs import assemble, find_runs
from kvkeep.chat.rendering.tool_style import INSTRUCTIONS_END
from kvkeep.errors import InputError, check_limit
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.splice import Splice, ends_in_started_reply, last_question
from kvkeep.session.state import State
from kvkeep.session.toolkit import FEWER_MESSAGES, Toolkit


@dataclass(frozen=True)
class Splicer:
    """Builds the `Splice` for one request: how much of the session's stream is kept, and which tokens follow."""

    toolkit: Toolkit
    state: State
    request: Generate
    setup: Setup

    @cached_property
    def has_outdated_tools(self) -> bool:
        """Whether the stream describes its tools in kvkeep's generic format, although the model's format is known.

        A session stored by an earlier release may do so. It is rendered again when its next messages arrive.
        """
        state, toolkit = self.state, self.toolkit
        if not (state.setup.tools and state.first and state.transcript and toolkit.renderer.tool_style.has_tools):
            return False
        opening_end = toolkit.model.tokenizer.decode(state.log.tokens[max(0, state.first - 256) : state.first])
        return (
            INSTRUCTIONS_END in opening_end
            and INSTRUCTIONS_END not in state.transcript.messages[0].content + state.setup.tools
        )

    def from_message(self, history: History, known: int, start: int, is_started: bool, may_copy: bool) -> Splice:
        """Return a splice that keeps the first `known` messages, which end at position `start`, and renders the rest.

        With `may_copy`, long runs of messages that the session has elsewhere are copied, and not tokenised again.
        """
        toolkit, transcript, tokens = self.toolkit, self.state.transcript, self.state.log.tokens
        messages, after = history.messages[known:], tokens[start - 1] if start else None
        kwargs = self._template_kwargs(history.messages)
        tools, check = self.setup.tools, toolkit.check_rendered
        render = partial(toolkit.renderer.render, template_kwargs=kwargs, tools_json=tools, check_text=check)
        may_copy &= not self.has_outdated_tools
        runs = list(find_runs(messages, history.fingerprints[known:], transcript, bool(start))) if may_copy else []
        starts, stops = [0, *(run.own + run.length for run in runs)], [*(run.own for run in runs), len(messages)]
        toolkit.check_messages([each for a, b in zip(starts, stops, strict=True) for each in messages[a:b]])
        earlier = transcript.messages[max(0, known - EARLIER_MESSAGES) : known]
        if runs:
            rendered = assemble(render, messages, runs, transcript, tokens, after, earlier, is_started)
        else:
            rendered = render(messages, after, earlier, is_started)
            check_limit("messages", len(rendered.tokens), toolkit.limits.tokens, "new tokens", FEWER_MESSAGES)
        started = messages.pop() if is_started else None
        splice = Splice(start, rendered.tokens, known, messages, rendered.shifted(start), started)
        # A reply's last token has not been read yet, so putting the template's own in its place costs nothing.
        if rendered.closer is not None and start > self.state.read_position:
            return replace(splice, kept_tokens=start - 1, prompt=[rendered.closer, *rendered.tokens])
        return splice

    def _template_kwargs(self, messages: Sequence[Message]) -> dict[str, Any]:
        system = messages[0].content if messages and messages[0].role == "system" else ""
        return self.toolkit.template.used_kwargs(self.request.template_kwargs, system)

    def addition(self) -> Splice:
        """Return the splice that appends a plain prompt or new messages to the session.

        New messages are treated as a history that begins with the session's whole transcript.
        """
        state, request, transcript = self.state, self.request, self.state.transcript
        given = request.input.messages if isinstance(request.input, NewMessages) else []
        is_started = ends_in_started_reply(given, request.continue_final_message)
        prompt = "" if isinstance(request.input, NewMessages | History) else request.input
        text = self.toolkit.tokenize(prompt, opening=not state.position)
        begins_as_chat = not state.position or (bool(transcript) and not state.log.roles[0].at)
        if (has_other_tools := self.setup.tools != state.setup.tools) and not (given and begins_as_chat):
            raise InputError("tools go with the messages of a session that began with messages; send those", "tools")
        has_other_tools |= bool(given) and begins_as_chat and self.has_outdated_tools
        ends_in_reply = transcript and transcript.messages[-1].role == "assistant" and transcript.end == state.position
        if not given and (ends_in_reply or not transcript):
            return Splice(state.position, text, max(0, len(transcript) - 1))  # the reply, if there is one, will grow

        # Some templates put the system message inside the first user message, so until that comes all is rendered anew.
        is_opening = begins_as_chat and all(each.role == "system" for each in transcript.messages)
        known = 0 if is_opening or has_other_tools else len(transcript)
        history = transcript.as_history().extended([each._replace(pin=each.pin or request.pin) for each in given])
        start = transcript.end if known else 0 if begins_as_chat else state.position
        splice = self.from_message(history, known, start, is_started, may_copy=has_other_tools)
        replies = bool(text or request.generation.max_tokens)
        if not given and replies:
            splice = splice.keeping(state.log, state.position)
            return replace(splice, prompt=[*splice.prompt, *text])

        # The stream may end in the header of a reply that was never made. It is taken back, which is free while unread.
        content_end = splice.places[-1].end if splice.messages else start
        settled = max(transcript.end or state.position, state.read_position)
        limit = min(splice.start_of(len(transcript) - known), settled)
        splice = splice if has_other_tools else splice.keeping(state.log, limit)
        unread = 0 if replies or is_started else splice.end - max(splice.kept_tokens, content_end)
        return replace(splice, unread=unread, question=last_question(splice.messages) if given else None)
