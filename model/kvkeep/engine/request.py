"""What a turn asks for, and whether its session can do it. Nothing here changes a session."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvkeep.backends.base import Floats
from kvkeep.backends.shape import Shape
from kvkeep.cache.sizing import allocated_bytes
from kvkeep.engine.log import Recall, RoleStart, Skim, Switch
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.session import Session
from kvkeep.errors import InputError, OverflowingError
from kvkeep.models.load import Model
from kvkeep.models.shares import Shares
from kvkeep.policies.base import DEFAULT_FIRST, LARGEST, Policy
from kvkeep.spans import Span, total, without
from kvkeep.text.thought import Thought

# Receives a position, and the logits [rows, vocabulary] that predict the tokens from there on. It must copy what it
# keeps.
Observer = Callable[[int, Floats], None]


class Constraint(Protocol):
    """Says which tokens may come next in one reply. It allows an end token only where the reply is complete."""

    is_free_text: bool  # stop strings apply only while this is true
    must_end: bool  # an end token ends the reply even under `ignore_eos`

    def restrict(self, logits: Floats) -> Floats:
        """Return a copy in which the tokens that may not come next have -inf."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class TurnRequest:
    prompt: Sequence[int]
    policy: Policy  # resolved or not
    first: int = DEFAULT_FIRST  # what `first: auto` is to mean, if this is the session's first turn
    rebuild: bool = False
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    thought: Thought | None = None  # stop strings do not apply within it
    ignore_eos: bool = False
    new_constraint: Callable[[], Constraint] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    pins: tuple[Span, ...] | None = None  # all that is to be pinned from this turn on. None: the same as before
    question: tuple[Span, ...] = ()  # see `Switch`. It counts only together with `pins`.
    lists_question: bool | None = None  # None: the same as before
    skims: Sequence[Span] = ()  # within the prompt or, with `rebuild`, anywhere. A token must be read after the last.
    recall: Recall | None = None  # at a position within the prompt, after the skims
    roles: Sequence[RoleStart] = ()  # of the prompt's messages, and of the reply
    unread: int = 0  # with max_tokens 0: leave this many of the stream's last tokens for the next turn to read
    checkpoint_at: int | None = None  # when the reader is at this position, keep a copy of the cache
    shares_checkpoint: bool = False  # `Turn.branch` has that copy even after the session has dropped it
    observer: Observer | None = None  # for the prompt's tokens after its first `observe_after`
    observe_after: int = 1
    background: bool = False  # runs only while no other turn does


def session_shares(model: Model, session: Session, rebuild: bool) -> Shares:
    """A session keeps the shares that it first had, or its lack of them, until it is rebuilt. Empty: it has none."""
    own = None if rebuild else session.log.shares
    return own if own is not None and len(own) in (0, model.shape.cache_heads) else model.shares or ()


def session_pins(session: Session, request: TurnRequest) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """The pins, and the open question, from this turn on."""
    log = session.log
    if request.pins is not None:
        return request.pins, request.question
    end = len(log.tokens) if request.prompt or request.max_tokens else LARGEST
    return log.pins_before(end), log.question_before(end)


def pinned_beside(policy: Policy, pins: Sequence[Span]) -> int:
    """The number of tokens in `pins` that the policy does not pin by itself."""
    return total(without(pins, policy.pinned))


def restart_room(shape: Shape, policy: Policy) -> int:
    """How many tokens requests may pin under learned positions, where a restart reads half the table at most."""
    can_restart = shape.learned_positions and policy.limit is not None
    return max(0, (shape.context - 1) // 2 - total(policy.pinned)) if can_restart else shape.context


def check_pins(shape: Shape, policy: Policy, pins: Sequence[Span], question: Sequence[Span]) -> None:
    for spans, most in ((pins, policy.pin_room), ([*pins, *question], policy.question_room)):
        room, count = min(most, restart_room(shape, policy)), pinned_beside(policy, spans)
        if count > room:
            problem = f"the pins have {count} tokens, and {policy} has room for {room}"
            budget = f"in its budget of {policy.limit or shape.context}"
            raise InputError(f"{problem} {budget}; pin less, let a pin go, or raise the budget", "pin")


def context_after_prompt(session: Session, request: TurnRequest) -> int:
    """The tokens of the model's context that would be in use after the prompt, if the turn evicted nothing."""
    used = len(session.log.tokens)
    if not request.rebuild:
        used = session.state.context_used if session.state else used - total(session.log.skims())
    return used + len(request.prompt) - total(request.skims) + (len(request.recall.tokens) if request.recall else 0)


def checked(model: Model, session: Session, request: TurnRequest, policy: Policy) -> TurnRequest:
    """Refuse a request that the session cannot serve. Under `full`, lower `max_tokens` to what the context holds."""
    shape, prompt, held = model.shape, request.prompt, len(session.log.tokens)
    if not prompt and not held:
        raise InputError("prompt is empty and the session is new; send some text or token ids", "prompt")
    if prompt and not 0 <= min(prompt) <= max(prompt) < shape.vocabulary:
        at = next(at for at, token in enumerate(prompt) if not 0 <= token < shape.vocabulary)
        raise InputError(f"prompt[{at}] is {prompt[at]}; token ids run from 0 to {shape.vocabulary - 1}", "prompt")
    if not prompt and not request.max_tokens and not request.rebuild and not session.state:
        return request  # it only replays what has been read before
    check_pins(shape, policy, *session_pins(session, request))
    room = shape.context - context_after_prompt(session, request)
    if request.max_tokens <= room:
        return request
    if policy.limit is None:
        if room < 1:
            problem = f"the session would hold {shape.context - room} tokens, in a context of {shape.context}"
            raise OverflowingError(f"{problem}; use a policy that evicts, such as auto", "prompt")
        return replace(request, max_tokens=room)
    if shape.learned_positions and 2 * total(policy.pinned) >= shape.context:
        raise InputError(
            f"policy {policy} pins half or more of the model's {shape.context} learned positions, "
            f"so the session cannot pass their end; pin fewer than {shape.context // 2}",
            "policy",
        )
    return request


def peak_bytes(model: Model, session: Session, request: TurnRequest, policy: Policy, reply_tokens: int) -> int:
    """The most that the session allocates until the reply has so many tokens, including a replay and a checkpoint."""
    log, backend, shape = session.log, model.backend, model.shape
    reader = None if request.rebuild else session.reader
    since = len(log.events) if request.rebuild else reader.applied if reader else log.last_rebuild() or 0
    events = [*log.events[since:], Switch(len(log.tokens), policy), *(Skim(*span) for span in request.skims)]
    events += [request.recall] if request.recall else []
    events.append(Switch(len(log.tokens) + len(request.prompt) + reply_tokens, policy))
    current = reader.cache.policy if reader else None
    position, entries = (reader.position, reader.cache.entries + reader.inserted) if reader else (0, 0)
    peak = session.reader.allocated_bytes if session.reader else 0
    for event in events:
        position, entries = event.at, entries + event.at - position
        if not isinstance(event, Switch):
            entries += event.at - event.end if isinstance(event, Skim) else len(event.tokens)
            continue
        if current:
            may_restart = shape.learned_positions and position > shape.context
            most = entries + shape.context // 2 if may_restart else entries
            peak = max(peak, allocated_bytes(backend, current, most))
            entries = min(entries, current.limit or entries)
        current = event.policy
    checkpoint = session.checkpoint.contents.nbytes if session.checkpoint else 0
    return peak + max(checkpoint, 0 if request.checkpoint_at is None else peak)
