"""Samples a reply's tokens: applies the penalties and bans to each row of logits, and then draws from it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats
from kvkeep.engine.draw import Filters, draw
from kvkeep.engine.dry import Dry, DryPenalty
from kvkeep.engine.nucleus import NEGLIGIBLE
from kvkeep.errors import InputError
from kvkeep.text.tokenizer import Tokenizer
from kvkeep.text.vocabulary import Vocabulary

LONGEST_WINDOW = 1 << 18  # of `repeat_last_n` and of DRY, which bounds the time that a step spends on them


@dataclass(frozen=True)
class Sampling(Dry, Filters):
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1  # the newest tokens that `repetition_penalty` counts. For -1, see `Sampler`.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    allowed_token_ids: Sequence[int] = ()  # empty: all


def log_normaliser(logits: Floats) -> float:
    """Return the log-sum-exp of the logits. A token's logprob is its logit minus this."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(np.maximum(logits - peak, NEGLIGIBLE)).sum()))


class Sampler:
    """Samples one turn's tokens. `stream` holds the tokens before them. DRY and bad words need `tokenizer`.

    The presence and frequency penalties count only this turn's tokens, as at OpenAI. The repetition penalty also
    counts the last `limit` tokens of `stream`, or all of them if `limit` is None, as transformers does.
    If `repeat_last_n` is 0 or more, it counts a sliding window of that size instead, as in llama.cpp.
    """

    def __init__(
        self,
        sampling: Sampling,
        stream: Sequence[int] = (),
        limit: int | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._settings, self._counts = sampling, Counter[int]()
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        self._penalises = bool(has_penalty or sampling.logit_bias)
        counts_earlier = sampling.repetition_penalty != 1 and sampling.repeat_last_n < 0
        self._earlier = np.unique(np.asarray(stream[-(limit or 0) :] if counts_earlier else (), np.int64))
        self._recent = array("I", stream[-LONGEST_WINDOW:])  # the stream's end, and then this turn's tokens
        self._allowed = np.asarray(sampling.allowed_token_ids, np.int64)
        self._bad_words = BadWords(sampling.bad_words, tokenizer) if sampling.bad_words and tokenizer else None
        self._dry, self._dry_window = None, sampling.dry_penalty_last_n
        if sampling.dry_multiplier and self._dry_window and tokenizer:
            self._dry = DryPenalty(sampling, Vocabulary(tokenizer), self._recent)
            self._dry_window = self._dry_window if self._dry_window > 0 else limit or LONGEST_WINDOW

    def sample(self, logits: Floats, position: int, avoided: Sequence[int] = ()) -> int:
        """Sample the next token. The tokens in `avoided` are banned, unless no other token is possible."""
        bans = self._bad_words or len(self._allowed)
        if self._penalises or self._dry or bans or avoided:
            logits = logits.copy()
        if self._penalises:
            self._penalise(logits)
        if self._dry:
            self._dry.apply(logits, self._newest(self._dry_window))
        if bans:
            self._ban(logits)
        if avoided:
            _ban_unless_last(logits, [token for token in avoided if token < len(logits)])
        token = draw(logits, self._settings, position)
        self._counts[token] += 1
        self._recent.append(token)
        if self._dry:
            self._dry.advance(self._recent)
        return token

    def _newest(self, count: int) -> NDArray[np.uint32]:
        return np.asarray(self._recent[max(0, len(self._recent) - min(count, LONGEST_WINDOW)) :], np.uint32)

    def _penalise(self, logits: Floats) -> None:
        """Apply the logit bias, and then the repetition, presence and frequency penalties."""
        settings = self._settings
        logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        tokens, counts = np.array(list(self._counts), np.int64), np.array(list(self._counts.values()))
        if (ratio := settings.repetition_penalty) != 1:
            has_window = settings.repeat_last_n >= 0
            seen = self._newest(settings.repeat_last_n) if has_window else np.concatenate((self._earlier, tokens))
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / ratio, logits[seen] * ratio)
        logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts

    def _ban(self, logits: Floats) -> None:
        """Give -inf to the tokens that are not allowed, and to those that would complete a bad word."""
        if len(self._allowed):
            allowed = self._allowed[self._allowed < len(logits)]
            kept = logits[allowed]
            logits[:] = -np.inf
            logits[allowed] = kept
        if self._bad_words:
            logits[self._bad_words.completions(self._recent)] = -np.inf
        if logits.max() == -np.inf:
            param = "allowed_token_ids" if len(self._allowed) else "bad_words"
            raise InputError(f"{param} leaves no token with which the reply could go on; allow more", param)


class BadWords:
    """Words that a reply must not contain. As in vLLM, each is banned both with and without a leading space."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        self._last_tokens = defaultdict[tuple[int, ...], list[int]](list)  # by the tokens before them
        for word in words:
            for spelling in (word.lstrip(" "), f" {word.lstrip(' ')}"):
                if (tokens := tokenizer.encode(spelling, param="bad_words")) and tokens[-1] < tokenizer.size:
                    self._last_tokens[tuple(tokens[:-1])].append(tokens[-1])
        self._lengths = set(map(len, self._last_tokens))

    def completions(self, stream: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a bad word after this stream."""
        endings = (tuple(stream[len(stream) - length :]) for length in self._lengths if length <= len(stream))
        return [token for ending in endings for token in self._last_tokens.get(ending, ())]


def _ban_unless_last(logits: Floats, tokens: list[int]) -> None:
    """Give these tokens -inf, unless no other token is possible, as at the end of a grammar."""
    before = logits[tokens]
    logits[tokens] = -np.inf
    if logits.max() == -np.inf:
        logits[tokens] = before
