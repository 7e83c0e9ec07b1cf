"""Embeds the texts of a request, on one thread that all requests share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvkeep.backends.base import Floats
from kvkeep.errors import ContextError, InputError, ModelError, check_limit, check_token_ids
from kvkeep.recall.sentence_encoder import SentenceEncoder
from kvkeep_server import limits
from kvkeep_server.resources import Resources
from kvkeep_server.turns.job import Job

T = TypeVar("T")
FEWER_TEXTS = "send them in several requests"


@dataclass(frozen=True)
class Embed:
    """A request for embeddings."""

    inputs: Sequence[str | list[int]]
    write: Callable[[Floats], str]  # formats one vector, on the worker's thread
    dimensions: int | None = None
    truncate_to: int | None = None  # tokens, or -1 for the model's maximum. None refuses a text that is too long.


class Embeddings:
    """Serves embedding requests, by passing one text at a time to a single worker thread.

    So concurrent requests interleave, a request stops when its client leaves, and embeddings never take more than one
    core from the engine.
    """

    def __init__(self, resources: Resources) -> None:
        self._model, self._worker = resources.embedding_model, resources.threads.embeddings
        self._encoder: SentenceEncoder | None = None

    async def embed(self, job: Job, request: Embed) -> tuple[list[str], int]:
        """Return each input's vector, formatted by `request.write`, and the total number of input tokens."""
        check_limit("input", len(request.inputs), limits.EMBEDDING_INPUTS, "texts", FEWER_TEXTS)
        characters = sum(len(each) for each in request.inputs if isinstance(each, str))
        check_limit("input", characters, limits.PROMPT_CHARACTERS, "characters", FEWER_TEXTS)
        encoder = self._encoder or await self._worker.run(self._load)
        if (request.dimensions or 0) > encoder.dimensions:
            problem = f"dimensions is {request.dimensions}, and {self._model.name} has {encoder.dimensions}"
            raise InputError(f"{problem}; lower it, or leave it out", "dimensions")
        least, most = len(encoder.frame) + 1, encoder.most_tokens
        if request.truncate_to not in (None, -1) and request.truncate_to not in range(least, most + 1):
            problem = f"truncate_prompt_tokens is {request.truncate_to}"
            raise InputError(f"{problem}; give -1, or a number from {least} to {most}", "truncate_prompt_tokens")
        texts, count, vectors = [], 0, []
        for index in range(len(request.inputs)):
            texts.append(await self._work(job, partial(self._tokens, encoder, request, index)))
            count += len(texts[-1])
            check_limit("input", count, limits.PROMPT_TOKENS, "tokens or more", FEWER_TEXTS)
        for tokens in texts:
            vectors.append(await self._work(job, partial(_written, encoder, request, tokens)))
        return vectors, count

    async def _work(self, job: Job, action: Callable[[], T]) -> T:
        if job.cancelled:
            raise job.cancel_reason
        return await self._worker.run(action)

    def _load(self) -> SentenceEncoder:
        try:
            self._encoder = self._encoder or SentenceEncoder(self._model)
        except ModelError as error:
            problem = f"cannot load the embedding model {self._model.name!r}: {error}"
            raise ModelError(f"{problem}. Or start the server with another --embedding-model") from error
        return self._encoder

    def _tokens(self, encoder: SentenceEncoder, request: Embed, index: int) -> list[int]:
        given, where, most = request.inputs[index], f"input[{index}]", encoder.most_tokens
        # One token more than the model takes is enough to tell that a text is too long.
        room = most + 1 if request.truncate_to is None else most if request.truncate_to < 0 else request.truncate_to
        if isinstance(given, str):
            tokens = encoder.tokenize(given, room)
        elif not set(encoder.frame) <= {given[0], given[-1]}:
            # LangChain sends the ids of OpenAI's tokenizer, which would give vectors that mean nothing.
            problem = f"{where} has token ids that lack the marks of {self._model.name}, so they are another model's"
            raise InputError(f"{problem}; send text, in LangChain with check_embedding_ctx_length=False", "input")
        else:
            check_token_ids("input", given, encoder.vocabulary)
            closing = given[-1:] if len(given) > room and given[-1] in encoder.frame else []
            tokens = given[: room - len(closing)] + closing
        if not tokens:
            raise InputError(f"{where} has no tokens; send some text", "input")
        if len(tokens) > most:
            problem = f"{where} has more than {most} tokens, which is the maximum context length of {self._model.name}"
            raise ContextError(f"{problem}; split it, or send truncate_prompt_tokens: -1 to cut it", "input")
        return tokens


def _written(encoder: SentenceEncoder, request: Embed, tokens: list[int]) -> str:
    return request.write(encoder.embed([tokens], request.dimensions)[0])
