"""What a turn asks of the engine, as a value: the log to read, and how to generate after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvkeep.backends.base import Floats
from kvkeep.backends.shape import Shape
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, Recall, RoleStart, Skim, Switch
from kvkeep.engine.sampling import Sampling
from kvkeep.errors import InputError, OverflowingError, check_token_ids
from kvkeep.policies.base import LARGEST, Policy
from kvkeep.spans import Span, total, without
from kvkeep.text.thought import Thought


class Constraint(Protocol):
    """Says which tokens may come next in one reply. It allows an end token only where the reply is complete."""

    is_free_text: bool  # stop strings apply only while this is true
    must_end: bool  # an end token ends the reply even under `ignore_eos`

    def restrict(self, logits: Floats) -> Floats:
        """Return a copy of the logits in which the tokens that may not come next have -inf."""

    def advance(self, token: int) -> None: ...


# Decides on recall in mid-reply. It gets the log after each of one reply's tokens, and may return a recall to be read
# before that token.
ReplyRecall = Callable[[Log], Recall | None]


@dataclass(frozen=True)
class Generation:
    """The settings for generating one reply: its length, sampling, stop conditions, logprobs and constraint."""

    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    thought: Thought | None = None  # stop strings do not apply within it
    new_constraint: Callable[[], Constraint] | None = None
    min_tokens: int = 0  # nothing ends the reply before it has so many, but for `max_tokens` and the end of a grammar
    stop_token_ids: Sequence[int] = ()  # they end the reply as an end token does, even under `ignore_eos`
    include_stop_str_in_output: bool = False


@dataclass(frozen=True)
class TurnPlan:
    """One turn for the engine. The engine works on a copy of `log`, so a plan can be run many times, or dropped."""

    log: Log  # with the turn's prompt and events
    prompt_start: int
    generation: Generation = field(default_factory=Generation)
    unread: int = 0  # with max_tokens 0: leave this many of the stream's last tokens for the next turn to read
    evicted_before: int = 0  # the turn's own evictions are those beyond this number
    is_rebuild: bool = False
    recall: Recall | None = None  # the log's last event, if this turn has added one
    new_reply_recall: Callable[[], ReplyRecall] | None = None
    checkpoint_at: int | None = None  # the position that a later turn may want to go back to
    is_continued: bool = True  # if not, no later turn will start from this one, and it takes no state checkpoints
    observe_from: int | None = None  # the first position whose logits the turn's observer gets

    @property
    def policy(self) -> Policy:
        return self.log.switch_before(len(self.log.events)).policy

    @property
    def read_end(self) -> int:
        """The position that the reader must reach before the turn can sample its first token, or end."""
        return len(self.log.tokens) - self.unread

    @property
    def latest_start(self) -> int:
        """The latest position from which the turn may start reading. It is the `limit` for `best_start`."""
        return self.read_end if self.observe_from is None else self.observe_from

    def with_recall(self, recall: Recall) -> "TurnPlan":
        """Return a copy of the plan with a recall added, which must lie within the prompt, after its skims."""
        return replace(self, log=replace(self.log, events=[*self.log.events, recall]), recall=recall)


def plan_turn(
    shape: Shape,
    log: Log,
    cache: CacheState | None,
    switch: Switch,
    prompt: Sequence[int] = (),
    generation: Generation | None = None,
    roles: Sequence[RoleStart] = (),
    skims: Sequence[Span] = (),
    unread: int = 0,
) -> TurnPlan:
    """Plan a turn that appends a prompt to a copy of the log. Raises InputError if the turn is not possible.

    `cache` describes the cache after `log`, if that is known. `switch` has the policy and pins from this turn on, and
    its policy must be resolved. `skims` lie within the prompt or, in a rebuild, anywhere. Under `full`, `max_tokens` is
    lowered to what the context has room for.
    """
    start, generation, is_rebuild = len(log.tokens), generation or Generation(), switch.kind == "rebuild"
    if not prompt and not start:
        raise InputError("prompt is empty and the session is new; send some text or token ids", "prompt")
    check_token_ids("prompt", prompt, shape.vocabulary)
    check_token_ids("stop_token_ids", generation.stop_token_ids, shape.vocabulary)
    check_token_ids("allowed_token_ids", generation.sampling.allowed_token_ids, shape.vocabulary)
    check_pins(shape, switch.policy, switch.pins, switch.question)
    used = start if is_rebuild else cache.context_used if cache else start - total(log.skims())
    generation = _within_context(shape, switch.policy, used + len(prompt) - total(skims), generation)

    has_other_policy = switch.policy != log.policy or switch.shares not in (None, log.shares)
    has_other_pins = (switch.pins, switch.question) != (log.pins_before(), log.question_before())
    log = log.copy()
    if is_rebuild or has_other_policy or has_other_pins:
        # A change of pins alone leaves the unread tokens unread, since reading them could evict what it pins.
        at = start if has_other_policy else min(start, start + len(prompt) - unread)
        log.events.append(replace(switch, at=at, kind=switch.kind if log.events else "rebuild"))
    log.events += [Skim(*span) for span in skims]
    log.tokens.extend(prompt)
    log.roles.extend(roles)
    return TurnPlan(log, start, generation, unread, cache.evicted if cache and not is_rebuild else 0, is_rebuild)


def plan_catching_up(log: Log) -> TurnPlan:
    """Plan a turn that adds nothing, and only reads the log as far as its last turn did."""
    return TurnPlan(log, len(log.tokens), unread=log.unread_at(len(log.tokens)), evicted_before=LARGEST)


def _within_context(shape: Shape, policy: Policy, used: int, generation: Generation) -> Generation:
    """Return `generation`, with `max_tokens` lowered to fit the model's context if the policy never evicts.

    Raises if no token would fit, or if the policy pins too many learned positions to pass the context's end. `used` is
    the number of tokens in the context after the prompt, if nothing is evicted.
    """
    room = shape.context - used
    if generation.max_tokens <= room:
        return generation
    if policy.limit is None:
        if room < 1:
            problem = f"the session would hold {used} tokens, in a context of {shape.context}"
            raise OverflowingError(f"{problem}; use a policy that evicts, such as auto", "prompt")
        return replace(generation, max_tokens=room)
    if shape.learned_positions and 2 * total(policy.pinned) >= shape.context:
        raise InputError(
            f"policy {policy} pins half or more of the model's {shape.context} learned positions, "
            f"so the session cannot pass their end; pin fewer than {shape.context // 2}",
            "policy",
        )
    return generation


def pinned_beside(policy: Policy, pins: Sequence[Span]) -> int:
    """Return the number of tokens in `pins` that the policy does not pin by itself."""
    return total(without(pins, policy.pinned))


def restart_room(shape: Shape, policy: Policy) -> int:
    """Return how many tokens requests may pin, given the model's kind of positions.

    When a learned position table runs out, the cache restarts by reading at most half a table of tokens again, and all
    pins must fit in that. If no restart can happen, the result is the whole context.
    """
    can_restart = shape.learned_positions and policy.limit is not None
    return max(0, (shape.context - 1) // 2 - total(policy.pinned)) if can_restart else shape.context


def check_pins(shape: Shape, policy: Policy, pins: Sequence[Span], question: Sequence[Span]) -> None:
    for spans, most in ((pins, policy.pin_room), ([*pins, *question], policy.question_room)):
        room, count = min(most, restart_room(shape, policy)), pinned_beside(policy, spans)
        if count > room:
            problem = f"the pins have {count} tokens, and {policy} has room for {room}"
            budget = f"in its budget of {policy.limit or shape.context}"
            raise InputError(f"{problem} {budget}; pin less, let a pin go, or raise the budget", "pin")
