"""The library's session: a conversation, run on its runtime's engine."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from pydantic import ValidationError

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.fields import GenerateFields, describe_fault
from kvkeep.conversation.heads import HeadsReply
from kvkeep.conversation.requests import Generate, ListHeads, Pin, Request, Rewind, Score, Search, Unpin
from kvkeep.conversation.results import CacheReply, Reply, ScoreReply, TranscriptMessage
from kvkeep.conversation.saving.file import encode_file
from kvkeep.conversation.searching import SearchReply
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.thread import EngineThread
from kvkeep.errors import InputError
from kvkeep.policies.registry import Spec
from kvkeep.runtime.running import RunningTurn, Stream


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
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: bool


class Session:
    """A stream of tokens with a K/V cache of its own. `Runtime.session` makes one.

    It runs one turn at a time: a call from another thread waits, and any call stops a stream that is still open.
    """

    def __init__(self, engine: EngineThread, conversation: Conversation, policy: Spec | None = None) -> None:
        self._engine, self._conversation = engine, conversation
        if policy is not None:
            conversation.toolkit.choose_policy([policy])
        self._first_policy = policy  # for when the stream is empty
        self._lock = threading.RLock()
        self._running: RunningTurn | None = None

    @property
    def cache(self) -> CacheReply | None:
        """The figures after the last turn, or None while the session is empty."""
        cache = self._state().cache
        return CacheReply.of(cache) if cache else None

    @property
    def token_ids(self) -> list[int]:
        """The whole stream, evicted tokens included."""
        state = self._state()
        return state.log.tokens[: state.size.tokens].tolist()

    @property
    def messages(self) -> list[TranscriptMessage]:
        """The transcript: every message that was sent as one, and every reply to them."""
        return self._state().messages()

    def generate(self, prompt: str | Sequence[int] | None = None, **options: Unpack[TurnOptions]) -> Reply:
        """Read a prompt, or new messages, and generate."""
        with self._lock:
            return self._start(self._request(prompt, options)).reply()

    def stream(self, prompt: str | Sequence[int] | None = None, **options: Unpack[TurnOptions]) -> Stream:
        """As `generate`, but yield each token as it is made."""
        with self._lock:
            return Stream(self._start(self._request(prompt, options)))

    def score(self, prompt: str | Sequence[int], policy: Spec | None = None) -> ScoreReply:
        """Measure how well the model predicts a text that follows the session's stream. The session is unchanged."""
        with self._lock:
            checked = self._request(prompt, {"policy": policy})
            return self._start(Score(checked.prompt, checked.policies)).wait().score()

    def heads(self) -> HeadsReply:
        """List what each layer and head holds."""
        with self._lock:
            return self._start(ListHeads()).wait().heads()

    def search(self, query: str) -> SearchReply:
        """List the passages that recall would consider for this query. The session is unchanged."""
        with self._lock:
            return self._start(Search(query)).wait().search()

    def pin(self, start: int, end: int | None = None, *, skim: int | None = None) -> None:
        """Never evict the message that has the position `start`, or the text from there to `end`.

        If some of it has been evicted, the session is rebuilt to bring it back. That rebuild skims, unless `skim` is 0.
        """
        with self._lock:
            self._start(Pin(start, end, self._request(None, {"skim": skim}).skim)).wait()

    def unpin(self, start: int) -> None:
        """Let go of the pin that begins at this position. `cache.pins` lists them."""
        with self._lock:
            self._start(Unpin(start)).wait()

    def fork(self, policy: Spec | None = None) -> "Session":
        """Copy the session, to go on from here in another way or under another policy."""
        with self._lock:
            self._stop_running()
            copy = Session(self._engine, self._conversation.fork(), self._first_policy if policy is None else policy)
        if policy is not None and copy.cache:
            copy.generate(policy=policy, max_tokens=0)
        return copy

    def rewind(self, *, position: int | None = None, messages: int | None = None) -> None:
        """Keep only so many tokens, or so many messages. The session is then as it was at that point."""
        with self._lock:
            self._start(Rewind(position, messages)).wait()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the session's log to a file.

        An earlier file of that name is replaced only once the new one is whole.
        """
        with self._lock:
            self._stop_running()
            data = encode_file(self._conversation.toolkit, self._conversation.state)
        target = Path(path).expanduser().resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}.{threading.get_ident()}")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise InputError(f"cannot write {path}: {error.strerror}", "path") from error

    def _request(self, prompt: str | Sequence[int] | None, options: TurnOptions) -> Generate:
        self._stop_running()
        fields = {name: value for name, value in {"prompt": prompt, **options}.items() if value is not None}
        policy = options.get("policy")
        if policy is None and not self._conversation.state.cache:
            policy = self._first_policy
        fields.pop("policy", None)
        try:
            # Not strict, so that tuples and numpy's numbers are accepted.
            checked = GenerateFields.model_validate(fields, strict=False)
        except ValidationError as error:
            raise InputError(*describe_fault(error.errors())) from None
        return checked.request([] if policy is None else [policy], self._conversation.toolkit.model.generation_config)

    def _start(self, request: Request) -> RunningTurn:
        self._stop_running()
        self._running = RunningTurn(self._engine, self._conversation, request)
        return self._running

    def _stop_running(self) -> None:
        if self._running:
            self._running.stop()
            self._running = None

    def _state(self) -> ConversationState:
        """While a turn runs, this is the state from before it."""
        if (running := self._running) and running.is_ending:
            running.stop()
        return self._conversation.state
