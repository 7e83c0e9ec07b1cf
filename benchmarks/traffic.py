"""Mixed traffic for `stress.py`: named sessions, forks, edited chats, tools, responses and clients that leave."""

import random
from collections import Counter
from typing import Any

import httpx

POLICIES = [
    *("full", "window:window=256", "sink", "sink:window=256,recall=96", "block:start=8,size=16,window=128"),
    *(f"{name}:budget=256" for name in ("h2o", "tova", "snapkv", "keydiff", "knorm", "random")),
    "fade:budget=256,recall=64",
]
CHAT_POLICIES = ["sink:window=256,recall=96", "fade:budget=384,recall=64"]
SESSIONS, CHATS = 150, 40
ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "attic", "cellar"]}}, "required": ["room"]}
TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": ROOM}}]


class Traffic:
    def __init__(self, client: httpx.AsyncClient, text: str, seed: int) -> None:
        self._client, self._text, self._chance = client, text, random.Random(seed)
        self.outcomes = Counter[str]()
        self.turns: dict[str, tuple[int, list[int]]] = {}  # each session's last acknowledged position and tokens
        self.responses: dict[str, str] = {}  # each acknowledged response's text
        self._histories = [list[dict[str, Any]]() for _ in range(CHATS)]
        self._forks = 0

    async def one(self) -> None:
        kinds = [self._named] * 4 + [self._chat] * 3 + [self._fork, self._leave, self._respond]
        try:
            await self._chance.choice(kinds)()
        except httpx.TransportError as error:
            self.outcomes[type(error).__name__] += 1

    async def lost(self) -> list[str]:
        """What was acknowledged and is not there."""
        missing = []
        for name, (end, tokens) in self.turns.items():
            found = await self._client.get(f"/sessions/{name}/tokens", params={"start": end - len(tokens), "end": end})
            missing += [name] if found.json().get("token_ids") != tokens else []
        for id, text in self.responses.items():
            missing += [id] if _text_of((await self._client.get(f"/v1/responses/{id}")).json()) != text else []
        return missing

    def _words(self, most: int) -> str:
        start = self._chance.randrange(len(self._text) - most)
        return self._text[start : start + self._chance.randint(20, most)]

    async def _post(self, path: str, **body: Any) -> Any:
        response = await self._client.post(path, json=body)
        reply = response.json()
        self.outcomes["200" if response.status_code == 200 else f"{response.status_code} {reply['error']['code']}"] += 1
        return reply if response.status_code == 200 else None

    async def _named(self) -> None:
        number = self._chance.randrange(SESSIONS)
        policy = self._chance.choice(POLICIES) if self._chance.random() < 0.1 else POLICIES[number % len(POLICIES)]
        name = self._chance.choice(list(self.turns)) if self.turns and self._chance.random() < 0.1 else f"s{number}"
        prompt = self._words(6000 if self._chance.random() < 0.1 else 400)
        if reply := await self._post("/generate", session_id=name, prompt=prompt, policy=policy, max_tokens=16):
            self.turns[name] = max(self.turns.get(name, (0, [])), (reply["cache"]["position"], reply["token_ids"]))

    async def _fork(self) -> None:
        if self.turns:
            origin, self._forks = self._chance.choice(list(self.turns)), self._forks + 1
            known, name = self.turns[origin], f"fork{self._forks}"
            if await self._post(f"/sessions/{origin}/fork", session_id=name):
                self.turns[name] = known

    async def _leave(self) -> None:
        body = {"session_id": f"s{self._chance.randrange(SESSIONS)}", "prompt": self._words(400), "stream": True}
        async with self._client.stream("POST", "/generate", json=body) as response:
            if response.status_code != 200:
                await response.aread()
                self.outcomes[f"{response.status_code} {response.json()['error']['code']}"] += 1
                return
            await anext(response.aiter_lines(), None)
            self.outcomes["200, and left"] += 1

    async def _chat(self) -> None:
        """A quarter each of the chats have a clock in the system message, trim their start, undo, and use a tool."""
        number = self._chance.randrange(CHATS)
        history, habit = list(self._histories[number]), number % 4
        if habit == 1 and len(history) > 12:
            del history[:2]
        if habit == 2 and self._chance.random() < 0.3:
            del history[-2:]
        calls = history[-1].get("tool_calls", []) if history else []
        history.append({"role": "tool" if calls else "user", "content": f"{self._words(300)} Who said that?"})
        system = f"You are assistant {number}." + (f" It is {self._chance.random()} o'clock." if habit == 0 else "")
        body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False} if habit == 3 else {}
        body |= {"policy": CHAT_POLICIES[number // 4 % 2], "max_tokens": 40 if habit == 3 else 16}
        if reply := await self._post(
            "/v1/chat/completions", messages=[{"role": "system", "content": system}, *history], **body
        ):
            self._histories[number] = [*history, reply["choices"][0]["message"]]

    async def _respond(self) -> None:
        previous = self._chance.choice([None, *list(self.responses)[-5:]])
        body = {"input": self._words(300), "previous_response_id": previous, "max_output_tokens": 16}
        if reply := await self._post("/v1/responses", policy=CHAT_POLICIES[0], **body):
            self.responses[reply["id"]] = _text_of(reply)


def _text_of(response: dict[str, Any]) -> Any:
    return response["output"][0]["content"][0]["text"] if "output" in response else None
