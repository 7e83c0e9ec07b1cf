"""Mixed traffic for `stress.py`, on all three protocols: sessions, forks, edits, tools and clients that leave."""

import random
from collections import Counter
from typing import Any

import httpx

POLICIES = [
    *("full", "window:window=256", "sink", "sink:window=256,recall=96", "block:start=8,size=16,window=128"),
    *(f"{name}:budget=256" for name in ("h2o", "tova", "snapkv", "keydiff", "knorm", "random")),
    "fade:budget=256,recall=64",
]
POLICIES += [None] * 6  # the server's default
CHAT_POLICIES = [None, "sink:window=256,recall=96", None, "fade:budget=384,recall=64"]
SESSIONS, CHATS = 150, 40
ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "attic", "cellar"]}}, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": ROOM}}]
ANTHROPIC_TOOLS = [{"name": "visit", "input_schema": ROOM}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PROTOCOLS = {CHAT: "openai", RESPONSES: "openai", MESSAGES: "anthropic"}  # any other path is native
HI = [{"role": "user", "content": "Hi"}]
GREETINGS = {
    "/generate": {"messages": HI, "max_tokens": 4, "session_id": "greeting"},
    CHAT: {"messages": HI, "max_tokens": 4, "tools": TOOLS},
    MESSAGES: {"messages": HI, "max_tokens": 4},
}
Json = dict[str, Any]
Answered = tuple[Json, str] | None
STORED_TOKENS = 1024  # a chat is stored once it has so many beside its system message and tools


class Traffic:
    """Sends random requests, and remembers every turn that the server has promised to keep."""

    def __init__(self, client: httpx.AsyncClient, text: str, seed: int) -> None:
        self._client, self._text, self._chance = client, text, random.Random(seed)
        self.outcomes = Counter[str]()
        self.acknowledged = 0
        self.turns: dict[str, list[tuple[int, list[int]]]] = {}  # by session: each turn's end, and its reply's tokens
        self.responses: dict[str, str] = {}  # each response's text
        self.chat_replies: dict[str, str] = {}  # the text of each reply in a stored chat, by its session_id
        self._histories = [list[dict[str, Any]]() for _ in range(CHATS)]
        self._forks = 0

    async def one(self) -> None:
        kinds = [self._named] * 3 + [self._chat] * 4 + [self._fork, self._leave, self._respond]
        try:
            await self._chance.choice(kinds)()
        except httpx.TransportError as error:
            self.outcomes[type(error).__name__] += 1

    def summary(self) -> str:
        turns = f"{sum(map(len, self.turns.values()))} turns in {len(self.turns)} sessions and forks"
        return f"{turns}, {len(self.chat_replies)} in stored chats, and {len(self.responses)} responses"

    async def lost(self) -> list[str]:
        """What was acknowledged and is not there."""
        missing = []
        for name, turns in self.turns.items():
            stream = list[int]()
            while len(stream) < max(turns)[0] and (
                page := await self._get(f"/sessions/{name}/tokens", "token_ids", start=len(stream))
            ):
                stream += page
            missing += [f"{name} at {end}" for end, tokens in turns if stream[end - len(tokens) : end] != tokens]
        for id, text in self.chat_replies.items():
            messages = await self._get(f"/sessions/{id}/messages", "messages", limit=1000)
            missing += [id] if not messages or messages[-1]["content"].strip() != text.strip() else []
        for id, text in self.responses.items():
            missing += [id] if _text_of((await self._client.get(f"{RESPONSES}/{id}")).json()) != text else []
        return missing

    async def _get(self, path: str, field: str, **query: int) -> Any:
        return (await self._client.get(path, params=query)).json().get(field)

    def _words(self, most: int) -> str:
        start = self._chance.randrange(len(self._text) - most)
        return self._text[start : start + self._chance.randint(20, most)]

    def _count(self, path: str, response: httpx.Response, note: str = "") -> None:
        code = note if response.status_code == 200 else response.json()["error"]["code"]
        self.outcomes[f"{PROTOCOLS.get(path, 'native')} {response.status_code} {code}".strip()] += 1

    async def _post(self, path: str, **body: Any) -> Any:
        self._count(path, response := await self._client.post(path, json=body))
        self.acknowledged += response.status_code == 200
        return response.json() if response.status_code == 200 else None

    async def _named(self) -> None:
        number = self._chance.randrange(SESSIONS)
        policy = self._chance.choice(POLICIES) if self._chance.random() < 0.1 else POLICIES[number % len(POLICIES)]
        name = self._chance.choice(list(self.turns)) if self.turns and self._chance.random() < 0.1 else f"s{number}"
        prompt = self._words(6000 if self._chance.random() < 0.1 else 400)
        if reply := await self._post("/generate", session_id=name, prompt=prompt, policy=policy, max_tokens=16):
            self.turns.setdefault(name, []).append((reply["cache"]["position"], reply["token_ids"]))

    async def _fork(self) -> None:
        if self.turns:
            origin, self._forks = self._chance.choice(list(self.turns)), self._forks + 1
            known, name = list(self.turns[origin]), f"fork{self._forks}"
            if await self._post(f"/sessions/{origin}/fork", session_id=name):
                self.turns[name] = known

    async def _leave(self) -> None:
        path, words = self._chance.choice(["/generate", CHAT, MESSAGES]), self._words(400)
        named = {"session_id": f"s{self._chance.randrange(SESSIONS)}", "prompt": words}
        body = named if path == "/generate" else {"messages": [{"role": "user", "content": words}]}
        async with self._client.stream("POST", path, json=body | {"stream": True}) as response:
            await (anext(response.aiter_lines(), None) if response.status_code == 200 else response.aread())
            self._count(path, response, "and left")

    async def _chat(self) -> None:
        """A quarter each of the chats have a clock in the system message, trim their start, undo, and use a tool.

        Every other group of four speaks Anthropic's protocol.
        """
        number = self._chance.randrange(CHATS)
        history, habit = list(self._histories[number]), number % 4
        if habit == 1 and len(history) > 12:
            del history[:2]
        if habit == 2 and self._chance.random() < 0.3:
            del history[-2:]
        question = f"{self._words(6000 if self._chance.random() < 0.1 else 300)} Who said that?"
        system = f"You are assistant {number}." + (f" It is {self._chance.random()} o'clock." if habit == 0 else "")
        body = {"policy": CHAT_POLICIES[number // 8 % 4], "max_tokens": 80 if habit == 3 else 16}
        ask = self._ask_anthropic if number // 4 % 2 else self._ask_openai
        if answered := await ask(system, history, question, habit == 3, body):
            self._histories[number], (reply, text) = history, answered
            policy = reply["cache"]["policy"]
            if reply["cache"]["position"] >= STORED_TOKENS + max(policy["first"], policy.get("system", 0)):
                self.chat_replies[reply["session_id"]] = text

    async def _ask_openai(self, system: str, history: list[Any], question: str, calls: bool, body: Json) -> Answered:
        """Add the question and its reply to the history, and return the server's reply with its text."""
        history.append({"role": "tool" if history and history[-1].get("tool_calls") else "user", "content": question})
        body |= {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False} if calls else {}
        if not (reply := await self._post(CHAT, messages=[{"role": "system", "content": system}, *history], **body)):
            return None
        history.append(reply["choices"][0]["message"])
        return reply, history[-1]["content"] or ""

    async def _ask_anthropic(self, system: str, history: list[Any], question: str, calls: bool, body: Json) -> Answered:
        ids = [block["id"] for block in history[-1]["content"] if "id" in block] if history else []
        results = [{"type": "tool_result", "tool_use_id": id, "content": question} for id in ids]
        history.append({"role": "user", "content": results or question})
        if calls:
            body |= {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
        if not (reply := await self._post(MESSAGES, system=system, messages=history, **body)):
            return None
        history.append({"role": "assistant", "content": reply["content"]})
        return reply, "".join(block.get("text", "") for block in reply["content"])

    async def _respond(self) -> None:
        previous = self._chance.choice([None, *list(self.responses)[-5:]])
        body = {"input": self._words(300), "previous_response_id": previous, "max_output_tokens": 16}
        if reply := await self._post(RESPONSES, **body):
            self.responses[reply["id"]] = _text_of(reply)


def _text_of(response: dict[str, Any]) -> Any:
    return response["output"][0]["content"][0]["text"] if "output" in response else None
