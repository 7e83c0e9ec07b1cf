"""The library's `Session`, which plans each call and runs it on the runtime's engine."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from pydantic import ValidationError

from kvkeep.engine.reader import copy_of
from kvkeep.engine.thread import EngineThread
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.policies.registry import Spec
from kvkeep.runtime.stream import RunningTurn, Stream
from kvkeep.session.fields import GenerateFields, describe_fault
from kvkeep.session.heads import HeadsReply, list_heads
from kvkeep.session.indexing import ready_for_forks
from kvkeep.session.live import LiveSession
from kvkeep.session.pins import plan_pin, plan_unpin
from kvkeep.session.plan import Plan, plan_reading, plan_rewind
from kvkeep.session.reply_plan import plan_reply
from kvkeep.session.requests import Generate
from kvkeep.session.results import CacheReply, Reply, ScoreReply, TranscriptMessage
from kvkeep.session.saving.file import encode_file
from kvkeep.session.score import plan_score, score_reply
from kvkeep.session.search import SearchReply, search
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit


class TurnOptions(TypedDict, total=False):
    """The fields of `POST /generate`, with the same defaults."""

    messages: Sequence[Mapping[str, Any]]
    policy: Spec | None
    rebuild: bool
    pin: bool
    skim: int | None
    continue_final_message: bool | None
    keep_question: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    grammar: str | None
    json_schema: Mapping[str, Any] | str | None
    guided_regex: str | None
    guided_choice: Sequence[str] | None
    guided_json: Mapping[str, Any] | str | None
    guided_grammar: str | None
    structured_outputs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    expect_position: int | None
    max_tokens: int
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    repeat_penalty: float
    repeat_last_n: int
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    top_n_sigma: float
    typical_p: float
    xtc_probability: float
    xtc_threshold: float
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    min_tokens: int
    n_predict: int
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: bool


class Session:
    """A stream of tokens with a K/V cache of its own. `Runtime.session` makes one.

    It runs one turn at a time: a call from another thread waits, and any call stops a stream that is still open.
    """

    def __init__(self, engine: EngineThread, toolkit: Toolkit, live: LiveSession, policy: Spec | None = None) -> None:
        self._engine, self._toolkit, self._live = engine, toolkit, live
        if policy is not None:
            toolkit.choose_policy([policy])
        self._first_policy = policy  # for when the stream is empty
        self._lock = threading.RLock()
        self._running: RunningTurn | None = None

    @property
    def cache(self) -> CacheReply | None:
        """The cache's policy and statistics after the last turn, or None while the session is empty."""
        cache = self._state().cache
        return CacheReply.of(cache) if cache else None

    @property
    def token_ids(self) -> list[int]:
        """The whole stream, evicted tokens included."""
        return self._state().log.tokens.tolist()

    @property
    def messages(self) -> list[TranscriptMessage]:
        """The session's transcript: every message that was sent in `messages`, and every reply to them."""
        return self._state().messages()

    def generate(self, prompt: str | Sequence[int] | None = None, **options: Unpack[TurnOptions]) -> Reply:
        """Read a prompt, or new messages, and generate."""
        with self._lock:
            for _ in (stream := self.stream(prompt, **options)):
                pass
        assert stream.reply
        return stream.reply

    def stream(self, prompt: str | Sequence[int] | None = None, **options: Unpack[TurnOptions]) -> Stream:
        """Read a prompt, or new messages, and yield each token as it is generated."""
        with self._alone() as state:
            arrived_at, live = time.perf_counter(), self._live
            plan = plan_reply(self._toolkit, state, self._request(prompt, options), live.snapshots)
            plan = plan.with_recall(live.index)
            live.index = plan.found.index if plan.found else live.index
            stream = Stream(self._engine, live, plan, arrived_at)
            self._running = stream._running
            return stream

    def score(self, prompt: str | Sequence[int], policy: Spec | None = None) -> ScoreReply:
        """Measure how well the model predicts a text that follows the session's stream. The session is unchanged."""
        with self._alone() as state:
            plan = plan_score(self._toolkit, state, self._request(prompt, {"policy": policy}))
            return score_reply(self._run(plan))

    def heads(self) -> HeadsReply:
        """List what each layer and head holds."""
        with self._alone() as state:
            self._apply(plan_reading(state))
            return list_heads(self._toolkit.model.shape, self._live)

    def search(self, query: str) -> SearchReply:
        """List the passages that recall would consider for this query. The session is unchanged."""
        with self._alone():
            return search(self._toolkit, self._live, query)

    def pin(self, start: int, end: int | None = None, *, skim: int | None = None) -> None:
        """Pin the span from `start` to `end`, or without `end` the message that contains position `start`.

        Pinned text is never evicted. If some of it has been evicted already, the session is rebuilt to bring it back.
        That rebuild skims, unless `skim` is 0.
        """
        with self._alone() as state:
            skim = self._request(None, {"skim": skim}).skim  # which checks it
            self._apply(plan_pin(self._toolkit.model.shape, state, start, end, skim))

    def unpin(self, start: int) -> None:
        """Remove the pin that begins at position `start`. `cache.pins` lists the pins."""
        with self._alone() as state:
            self._apply(plan_unpin(self._toolkit.model.shape, state, start))

    def fork(self, policy: Spec | None = None) -> "Session":
        """Return an independent copy of the session, optionally under another policy."""
        with self._alone():
            first_policy = self._first_policy if policy is None else policy
            self._live.index = ready_for_forks(self._toolkit, self._live.state, self._live.index)
            live = self._live.branch()
            live.cache = self._live.cache and copy_of(self._live.cache)
            copy = Session(self._engine, self._toolkit, live, first_policy)
        if policy is not None and copy.cache:
            copy.generate(policy=policy, max_tokens=0)
        return copy

    def rewind(self, *, position: int | None = None, messages: int | None = None) -> None:
        """Cut the session back to its first `position` tokens, or to its first `messages` messages.

        The session is then as it was at that point.
        """
        with self._alone() as state:
            self._apply(plan_rewind(self._toolkit.model.tokenizer, state, position, messages))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session's log to a file.

        An earlier file of that name is replaced only once the new one is whole, and its permissions are kept.
        """
        with self._alone() as state:
            data = encode_file(self._toolkit, state)
        target = Path(path).expanduser().resolve()
        unfinished = target.with_name(f".{target.name}.{os.getpid()}.{threading.get_ident()}")
        try:
            with unfinished.open("wb") as file:
                if target.is_file():
                    shutil.copymode(target, unfinished)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(target)
        except OSError as error:
            unfinished.unlink(missing_ok=True)
            raise InputError(f"cannot write {path}: {error.strerror}", "path") from error

    def _request(self, prompt: str | Sequence[int] | None, options: TurnOptions) -> Generate:
        fields = {name: value for name, value in {"prompt": prompt, **options}.items() if value is not None}
        policy = options.get("policy")
        if policy is None and not self._live.state.cache:
            policy = self._first_policy
        fields.pop("policy", None)
        try:
            # Not strict, so that tuples and numpy's numbers are accepted.
            checked = GenerateFields.model_validate(fields, strict=False)
        except ValidationError as error:
            raise InputError(*describe_fault(error.errors())) from None
        return checked.request([] if policy is None else [policy], self._toolkit.model.generation_config)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[State]:
        """Take the session's lock, stop any stream that is still open, and yield the session's state."""
        with self._lock:
            if self._running:
                self._running.stop()
            yield self._live.state

    def _apply(self, plan: Plan) -> None:
        if plan.turn:
            self._run(plan)
        else:
            self._live = LiveSession(plan.state)

    def _run(self, plan: Plan) -> Turn:
        assert plan.turn
        turn = Turn(self._toolkit.model, plan.turn)
        RunningTurn(self._engine, self._live, turn, lambda: plan.state_after(turn)).wait()
        return turn

    def _state(self) -> State:
        """Return the session's state after the last turn that has ended."""
        if (running := self._running) and (running.ended.is_set() or running.turn.cancelled):
            running.stop()
        return self._live.state
