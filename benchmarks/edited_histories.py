"""What a turn reads, and how soon its first token comes, when a running server's client changes its history.

python benchmarks/edited_histories.py TEXT http://127.0.0.1:8000/v1 --policy sink:window=256 --tokens 100000
python benchmarks/edited_histories.py TEXT http://127.0.0.1:8080/v1 --tokens 6000    # a server that cannot evict
python benchmarks/edited_histories.py TEXT http://127.0.0.1:8000/v1 --policy sink:window=256,recall=96 --cold 200000
python benchmarks/edited_histories.py TEXT http://127.0.0.1:8000/v1 --policy sink:window=256 --resend 1000000
"""

import argparse
import itertools
import json
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
from tokenizers import Tokenizer

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.text.files import read_text
from kvkeep_server.tools.events import events

Messages = list[dict[str, str]]
NOTE = {"role": "system", "content": "Keep to the style of the story."}
MESSAGE_TOKENS, TEMPLATE_TOKENS, ROUNDS = 45, 5, 5


def with_note(messages: Messages, depth: int) -> Messages:
    plain = [each for each in messages if each is not NOTE]
    return [*plain[: len(plain) - depth], NOTE, *plain[len(plain) - depth :]]


def in_the_middle(change: Callable[[Messages, Messages, Messages], Messages]) -> Callable[[Messages], Messages]:
    """`change` gets the messages before one exchange, that exchange, and those after it."""
    return lambda each: change(each[: (at := len(each) // 4 * 2 + 1)], each[at : at + 2], each[at + 2 :])


# Each gets the history with the new question at its end.
CHANGES: dict[str, Callable[[Messages], Messages]] = {
    "nothing": lambda each: each,
    "the oldest exchange is dropped": lambda each: [each[0], *each[3:]],
    "the system prompt has the time": lambda each: [system(f"It is {time.time():.3f}."), *each[1:]],
    "a message is edited": in_the_middle(lambda a, b, c: [*a, b[0] | {"content": secrets.token_hex(4)}, b[1], *c]),
    "an exchange is removed": in_the_middle(lambda a, b, c: a + c),
    "an exchange is moved": in_the_middle(lambda a, b, c: a + c[:8] + b + c[8:]),
    "two exchanges are undone": lambda each: [*each[:-5], each[-1]],
    "a note stays two from the end": lambda each: with_note(each, 2),
    "a note follows the question": lambda each: with_note(each, 0),
}


class Turn(NamedTuple):
    text: str
    seconds: float  # to the first token
    read: int
    last_event: dict


class Chats:
    def __init__(self, text: Path, url: str, policy: str | None) -> None:
        self.client, self.policy = httpx.Client(base_url=url, timeout=None, trust_env=False), policy
        tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL)
        ids = tokenizer.encode(" ".join(read_text(text).split())).ids
        size = MESSAGE_TOKENS - 2  # a number goes before each piece, so that no two messages are equal
        pieces = [tokenizer.decode(ids[at : at + size]).strip() for at in range(0, len(ids), size)]
        self._texts: Iterator[str] = (f"{number % 97} {piece}" for number, piece in enumerate(itertools.cycle(pieces)))

    def exchanges(self, tokens: int) -> Messages:
        roles = ["user", "assistant"] * (tokens // (MESSAGE_TOKENS + TEMPLATE_TOKENS) // 2)
        return [{"role": role, "content": next(self._texts)} for role in roles]

    def body(self, messages: Messages, max_tokens: int) -> bytes:
        fields = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        fields |= {"stream_options": {"include_usage": True}} | ({"policy": self.policy} if self.policy else {})
        return json.dumps(fields).encode()

    def send(self, messages: Messages, max_tokens: int = 8) -> Turn:
        body, headers, text, first = self.body(messages, max_tokens), {"Content-Type": "application/json"}, "", 0.0
        began = time.perf_counter()
        with self.client.stream("POST", "chat/completions", content=body, headers=headers) as response:
            for event in events(response.raise_for_status()):
                delta = "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                text, first = text + delta, first or (time.perf_counter() - began) * bool(delta)
        usage, skimmed = event["usage"], event.get("cache", {}).get("skimmed", 0)
        return Turn(
            text, first, usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] - skimmed, event
        )

    def go_on(self, messages: Messages) -> tuple[Messages, Turn]:
        turn = self.send(messages)
        return [*messages, {"role": "assistant", "content": turn.text}], turn


def system(more: str = "") -> dict[str, str]:
    return {"role": "system", "content": f"You are a helpful assistant. {more}".strip()}


def question(number: int) -> dict[str, str]:
    return {"role": "user", "content": f"Question {number}: what happens next in the story?"}


def changes(chats: Chats, tokens: int, rounds: int) -> None:
    """One chat gets each kind of change for some turns in a row."""
    messages, _ = chats.go_on([system(), *chats.exchanges(tokens), question(0)])
    numbers = itertools.count(1)
    for name, change in CHANGES.items():
        turns = []
        for _ in range(rounds):
            messages, turn = chats.go_on(change([*messages, question(next(numbers))]))
            turns.append(turn)
        read, seconds = (
            statistics.median(each.read for each in turns),
            statistics.median(each.seconds for each in turns),
        )
        most, length = max(each.read for each in turns), turn.last_event["usage"]["prompt_tokens"]
        print(f"{name}: read {read:.0f} (most {most}) of {length}, first token in {seconds * 1e3:.0f} ms", flush=True)


def cold(chats: Chats, tokens: int, rounds: int) -> None:
    for _ in range(rounds):
        code = str(10_000 + secrets.randbelow(90_000))
        short = chats.send(
            [
                system(),
                {
                    "role": "user",
                    "content": f"{code} " + " ".join(each["content"] for each in chats.exchanges(600)[:11]),
                },
            ]
        )
        fact = [{"role": "user", "content": f"My locker code is {code}."}, {"role": "assistant", "content": "Noted."}]
        asked = {"role": "user", "content": "What is my locker code?"}
        long = chats.send([system(), *fact, *chats.exchanges(tokens), asked], max_tokens=16)
        length, ratio = long.last_event["usage"]["prompt_tokens"], long.seconds / short.seconds
        found = "has the fact" if code in long.text else f"lacks the fact: {long.text!r}"
        print(f"{length} tokens: {long.seconds:.2f} s, {ratio:.2f} times a prompt of {short.read}; the reply {found}")


def resend(chats: Chats, tokens: int, rounds: int) -> None:
    """The server's own work is the time to the first token, less that of the same turn in a short chat."""
    long, short = [system()], chats.go_on([system(), *chats.exchanges(2000), question(0)])[0]
    for _ in range(-(-tokens // 200_000)):
        long, _ = chats.go_on([*long, *chats.exchanges(min(tokens, 200_000)), question(0)])
    extra, parsing = [], []
    for number in range(1, 4 * rounds):
        body, began = chats.body(long, 8), time.perf_counter()
        json.loads(body)
        parsing.append(time.perf_counter() - began)
        (long, slow), (short, quick) = (chats.go_on([*each, question(number)]) for each in (long, short))
        extra.append(slow.seconds - quick.seconds)
    own, parse = statistics.median(extra) * 1e3, statistics.median(parsing) * 1e3
    print(f"{slow.last_event['usage']['prompt_tokens']} tokens in {len(long)} messages, {len(body) / 2**20:.1f} MiB")
    print(f"{own:.1f} ms more than a short chat, all included: {own / parse:.2f} times json.loads's {parse:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the messages are cut from it")
    parser.add_argument("url")
    parser.add_argument("--policy")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--tokens", type=int, help="try each kind of change on a chat of this length")
    parser.add_argument("--cold", type=int, help="send a history of this length that the server has never seen")
    parser.add_argument("--resend", type=int, help="time the server's work for a known history of this length")
    flags = parser.parse_args()
    chats = Chats(flags.text, flags.url, flags.policy)
    for measure, tokens in ((changes, flags.tokens), (cold, flags.cold), (resend, flags.resend)):
        if tokens:
            measure(chats, tokens, flags.rounds)


if __name__ == "__main__":
    main()
