"""The child process. It reads pickled requests from stdin, and answers each with a grammar or an InputError.

llguidance cannot be interrupted, and some short schemas keep it busy without end. Here the system ends the process when
a request passes a limit, and all its memory is freed.
"""

import contextlib
import pickle
import random
import resource
import select
import signal
import sys
import time
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvkeep.chat.replies.compiler import ITEMS_IN_ROW, TokenFacts, usable_grammar
from kvkeep.chat.replies.grammar import with_answer
from kvkeep.chat.replies.rules import AnswerFormat, ReplyForm
from kvkeep.errors import InputError

MEMORY_BYTES = 512 << 20
IDLE_SECONDS = 60  # after which the process ends
HEAVY_SECONDS = 0.2  # it also ends after a request that took so long, since its heap may have grown
WALK_BYTES, WALK_SECONDS = 512, 0.4
# A walk ends early where the lexer has much to do. Such a grammar is no slower late in its reply than early.
WALK_LIMITS = LLParserLimits(max_items_in_row=ITEMS_IN_ROW, step_max_items=1 << 30, step_lexer_fuel=3000)


class ByteVocabulary(SimpleNamespace):
    """A small stand-in for a model's vocabulary: its tags, and after its last id a token for each byte."""

    def __init__(self, facts: TokenFacts) -> None:
        tokens = [b""] * facts.size + [bytes([byte]) for byte in range(255)]  # llguidance reserves the byte 255
        special = dict.fromkeys(facts.end_tokens, "<end>") | {id: name for name, id in facts.tags.ids.items()}
        for id, name in special.items():
            tokens[id] = b"\xff" + name.encode()
        super().__init__(tokens=tokens, eos_token_id=facts.end_tokens[0], bos_token_id=None, first_byte=facts.size)

    def __call__(self, text: bytes) -> list[int]:
        return [self.first_byte + byte for byte in text]


def check_ambiguity(tokenizer: LLTokenizer, first_byte: int, answer: AnswerFormat) -> None:
    """Follow a request's own grammar through a random text, and refuse it if that takes more than WALK_SECONDS.

    Under an ambiguous grammar each byte takes longer than the last, so its reply would fail halfway.
    """
    start = LLMatcher(tokenizer, with_answer("start: answer", answer), log_level=0, limits=WALK_LIMITS)
    matcher, chance, deadline = start.deep_copy(), random.Random(0), time.process_time() + WALK_SECONDS
    for _ in range(WALK_BYTES):
        bits = int.from_bytes(matcher.compute_bitmask()[first_byte // 8 :], "little") >> first_byte % 8
        if time.process_time() > deadline:
            problem = f"{answer.param} cannot be honoured (it is too ambiguous or too large)"
            raise InputError(f"{problem}; simplify it, so that a text can match in only one way", answer.param)
        if matcher.is_error():
            return
        if allowed := [byte for byte in range(255) if bits >> byte & 1]:
            matcher.consume_token(first_byte + chance.choice(allowed))
        else:
            matcher = start.deep_copy()


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    known, tokenizer = None, None
    while select.select([sys.stdin], [], [], IDLE_SECONDS)[0] and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        form: ReplyForm
        form, facts, seconds = pickle.load(sys.stdin.buffer)
        if tokenizer is None or facts != known:
            known, tokenizer = facts, LLTokenizer(TokenizerWrapper(ByteVocabulary(facts)))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and its signal ends the process
        result: str | InputError
        try:
            result = usable_grammar(tokenizer, form, facts)
            if form.rules.answer and form.rules.answer.grammar:
                check_ambiguity(tokenizer, facts.size, form.rules.answer)
        except InputError as error:
            result = error
        except MemoryError:
            signal.raise_signal(signal.SIGABRT)  # as llguidance does
        seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        if seconds - seconds_left > HEAVY_SECONDS:
            return


if __name__ == "__main__":
    main()
