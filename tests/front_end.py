"""A chat app that keeps its own history, may change it, and sends all of it with each request."""

POLICY = "sink:window=64"
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text, **fields):
    return {"role": "user", "content": text} | fields


def exchanges(count, label="question"):
    pairs = ((user(f"{label} {turn}"), {"role": "assistant", "content": f"answer {turn}"}) for turn in range(count))
    return [message for pair in pairs for message in pair]


def chatml(messages):
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return text + "<|im_start|>assistant\n"


class App:
    """The model's replies are letters, so that their text gives their tokens back.

    It lets its questions be evicted, since its oracle /score knows no messages and so pins none.
    """

    def __init__(self, server, messages=(SYSTEM,), name=None, **fields):
        self.server, self.messages, self.fields = server, list(messages), {"policy": POLICY} | fields
        self.headers, self.encode = {"X-Session-ID": name} if name else {}, server.service.model.tokenizer.encode

    def body(self, **more):
        letters = dict.fromkeys(self.encode("abcdefghijklmnop"), 100)
        defaults = {"max_tokens": 6, "temperature": 0, "logprobs": True, "logit_bias": letters, "keep_question": False}
        return defaults | {"messages": self.messages} | self.fields | more

    def send(self, *added, **more):
        """Send the history with these messages, and keep the reply. Gives the number of tokens that were read."""
        self.sent = self.messages = [*self.messages, *(user(each) if type(each) is str else each for each in added)]
        response = self.server.post("/v1/chat/completions", json=self.body(**more), headers=self.headers)
        assert response.status_code == 200, response.text
        self.reply = reply = response.json()
        self.id, self.cache, self.text = reply["session_id"], reply["cache"], reply["choices"][0]["message"]["content"]
        self.logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
        self.messages = [*self.messages, {"role": "assistant", "content": self.text}]
        self.cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["usage"]["prompt_tokens"] - self.cached - self.cache["skimmed"]

    def scored(self, prompt):
        """The logprobs of the last reply after these tokens, by /score, which never skims and reuses nothing."""
        made, policy = (
            self.encode(self.text),
            self.cache["policy"] | {"recall": 0} if "recall" in self.cache["policy"] else "full",
        )
        return self.server.ok("/score", prompt=prompt + made, policy=policy)["logprobs"][-len(made) :]

    def is_as_fresh(self):
        return self.logprobs == self.scored(self.encode(chatml(self.sent)))

    def text_at(self, spans):
        pieces = [self.server.get(f"/sessions/{self.id}/tokens?start={a}&end={b}").json()["pieces"] for a, b in spans]
        return "|".join(map("".join, pieces))

    def held_text(self):
        """All that any head holds."""
        heads = self.server.get(f"/sessions/{self.id}/heads").json()["heads"]
        return self.text_at({tuple(span) for head in heads for span in head["kept"]})

    def recalled_text(self):
        return self.text_at(self.cache["recalled"])
