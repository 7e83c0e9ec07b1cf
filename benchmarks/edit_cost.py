"""How much of a long chat a model with fixed state reads again after an edit, before and after `kill -9`.

python benchmarks/edit_cost.py MODEL --tokens 20000

It starts `kvkeep serve` with default settings. A second server reads each history afresh, and must give the same bits.
The exit status is 1 if a reply differs, or if a turn reads more than docs/histories.md allows.
"""

import argparse
import contextlib
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvkeep.spans import common_start
from kvkeep_server.tools.bench.served import served

Message = dict[str, str]
WORDS = ["river", "stone", "lamp", "under", "seven", "walks", "green", "slowly", "the", "of", "market", "sings"]
EXCHANGES_A_REQUEST = 5  # that are made up, and not generated, while the chat grows to its length
REPLY_TOKENS, THOUGHT_TOKENS = 24, 300
EDITED_AT = 0.97, 0.9, 0.8, 0.62, 0.4, 0.2, 0.02  # parts of the chat's messages
NEAR_THE_END, ANYWHERE = 64, 512  # the most tokens to read again; anywhere, a quarter of what follows is allowed too


class Chat:
    """One chat, on a server that can be killed and started again on the same store."""

    def __init__(self, model: str, scratch: Path) -> None:
        self._flags = [f"--model={model}", f"--store={scratch}/sessions.db", "--reuse-prefixes"]
        self.scratch, self.running, self._random = scratch, contextlib.ExitStack(), random.Random(0)
        self.restart()
        # Replies are digits, so that their text gives their tokens back.
        digits = (self.tokenize(digit)[-1] for digit in "0123456789")
        self._fields = {"temperature": 1, "seed": 1, "logprobs": True, "logit_bias": dict.fromkeys(digits, 100)}
        self.messages: list[Message] = [{"role": "system", "content": self.text(60)}]
        self.stream: list[int] = []
        self.reply: dict[str, Any] = {}
        self.state_bytes = 0

    def restart(self) -> None:
        self.running.close()  # with SIGKILL
        self.client = self.running.enter_context(served(self._flags, self.scratch)).client

    def tokenize(self, text: str) -> list[int]:
        return self.client.post("/tokenize", json={"prompt": text}).raise_for_status().json()["token_ids"]

    def text(self, words: int) -> str:
        return " ".join(self._random.choices(WORDS, k=words))

    def question(self) -> Message:
        return {"role": "user", "content": self.text(self._random.randint(10, 50))}

    def complete(self, client: httpx.Client, messages: list[Message], max_tokens: int) -> dict[str, Any]:
        body = self._fields | {"messages": messages, "max_tokens": max_tokens}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    def send(self, messages: list[Message], max_tokens: int = REPLY_TOKENS) -> None:
        self.reply = reply = self.complete(self.client, messages, max_tokens)
        self.messages, self.stream = [*messages, reply["choices"][0]["message"]], []
        while len(self.stream) < reply["cache"]["position"]:
            page = self.client.get(f"/sessions/{reply['session_id']}/tokens", params={"start": len(self.stream)})
            self.stream += page.raise_for_status().json()["token_ids"]

    def grow(self, tokens: int) -> None:
        sizes = []
        while len(self.stream) < tokens or len(sizes) < 2:
            made_up = [self.question() | {"role": role} for role in ("user", "assistant") * EXCHANGES_A_REQUEST]
            self.send([*self.messages, *made_up, self.question()])
            sizes.append((self.reply["cache"]["entries"], self.reply["cache"]["bytes"]))
        (entries, size), (more_entries, larger_size) = sizes[-2:]
        self.state_bytes = size - entries * (larger_size - size) // (more_entries - entries)

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return next(family.samples[0].value for family in families if family.name == f"kvkeep_{name}")


def regenerate(chat: Chat) -> list[Message]:
    chat.send([*chat.messages, chat.question()])
    return chat.messages[:-1]


def drop_a_thought(chat: Chat) -> list[Message]:
    """The client keeps only the end of a long reply."""
    chat.send([*chat.messages, chat.question()], THOUGHT_TOKENS)
    *earlier, reply = chat.messages
    return [*earlier, reply | {"content": reply["content"][-REPLY_TOKENS:]}, chat.question()]


def change_the_note(chat: Chat) -> list[Message]:
    note = {"role": "system", "content": f"{chat.text(12)}. Tokens left: "}
    chat.send([*chat.messages, chat.question(), note | {"content": note["content"] + "900"}])
    return [*chat.messages[:-2], note | {"content": note["content"] + "850"}]


def move_the_note(chat: Chat) -> list[Message]:
    note = {"role": "system", "content": chat.text(40)}
    chat.send([*chat.messages, chat.question(), note])
    return [*chat.messages[:-2], chat.messages[-1], chat.question(), note]


def edit(part: float) -> Callable[[Chat], list[Message]]:
    def edited(chat: Chat) -> list[Message]:
        messages, at = [*chat.messages, chat.question()], int(part * len(chat.messages))
        messages[at] = messages[at] | {"content": messages[at]["content"] + " again"}
        return messages

    return edited


def changes() -> Iterator[tuple[str, Callable[[Chat], list[Message]], bool]]:
    """Yield each change's name, the function that prepares its history, and whether it is near the chat's end."""
    for change in (regenerate, drop_a_thought, change_the_note, move_the_note):
        yield change.__name__.replace("_", " "), change, True
    for part in EDITED_AT:
        yield f"edit at {part:.0%}", edit(part), False


def measure(chat: Chat, fresh: httpx.Client, kills: bool) -> bool:
    """Print a line for each change, and return whether all were within their bounds and exact."""
    passed = []
    for name, prepare, is_near_the_end in changes():
        messages, before = prepare(chat), chat.stream
        if kills:
            chat.restart()
        chat.send(messages)
        usage = chat.reply["usage"]
        same = min(common_start(before, chat.stream), usage["prompt_tokens"])
        read_again = same - usage["prompt_tokens_details"]["cached_tokens"]
        allowed = NEAR_THE_END if is_near_the_end else max(ANYWHERE, (len(before) - same) // 4)
        expected = chat.complete(fresh, messages, REPLY_TOKENS)
        fresh.delete(f"/sessions/{expected['session_id']}").raise_for_status()
        assert not expected["usage"]["prompt_tokens_details"]["cached_tokens"]
        is_exact = chat.reply["choices"] == expected["choices"]
        passed.append(is_exact and read_again <= allowed)
        figures = f"read again {read_again} of {allowed} allowed, in a chat of {len(before)}"
        checkpoints = f"{chat.metric('cache_checkpoint_bytes') / chat.state_bytes:.1f} states in checkpoints"
        print(f"{name}: {figures}; {'exact' if is_exact else 'DIFFERS'}; {checkpoints}", flush=True)
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=20_000, help="the chat's length before the first change")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, served([f"--model={flags.model}"], Path(scratch)) as fresh:
        chat = Chat(flags.model, Path(scratch))
        with chat.running:
            chat.grow(flags.tokens)
            print(f"The fixed state has {chat.state_bytes:,} bytes. On one server:")
            passed = measure(chat, fresh.client, kills=False)
            print("With `kill -9` before each change:")
            passed &= measure(chat, fresh.client, kills=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
