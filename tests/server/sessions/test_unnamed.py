"""Chats with no session id. The oracle is /generate on the whole stream's token ids, in a fresh session."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from kvkeep_server.memory import session_logs
from kvkeep_server.sessions import chats
from serving import events, serve, wait_until

POLICY = "sink:window=64"


class Chat:
    """Its replies are letters, so that their text gives their tokens back, unless `bias` says otherwise."""

    def __init__(self, server, system="Be brief.", policy=POLICY, **options):
        self.server, self.policy, self.options = server, policy, options
        self.tokenizer = server.service.model.tokenizer
        self.bias = dict.fromkeys(self.tokenizer.encode("abcdefghijklmnop"), 100)
        self.messages = [{"role": "system", "content": system}]

    def body(self, **more):
        body = {"messages": self.messages, "policy": self.policy, "max_tokens": 6, "temperature": 0, "logprobs": True}
        return body | {"logit_bias": self.bias, "keep_question": False} | more

    def say(self, text, **more):
        self.messages = [*self.messages, {"role": "user", "content": text}]
        response = self.server.post("/v1/chat/completions", json=self.body(**more), **self.options)
        assert response.status_code == 200, response.text
        reply = response.json()
        self.prompt = self.tokenizer.encode(
            "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in self.messages)
            + "<|im_start|>assistant\n"
        )
        self.messages = [*self.messages, reply["choices"][0]["message"]]
        return reply

    def assert_fresh(self, reply):
        made = self.tokenizer.encode(reply["choices"][0]["message"]["content"])
        fresh = self.server.ok("/score", prompt=self.prompt + made, policy=reply["cache"]["policy"])
        assert logprobs(reply) == fresh["logprobs"][-len(made) :]
        assert reply["usage"]["prompt_tokens"] == len(self.prompt)


def logprobs(reply):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def read(reply):
    return reply["usage"]["prompt_tokens"] - cached(reply)


def framed(text):
    """The tokens of a user's message and the generation prompt."""
    return len(text) + len("user\n\nassistant\n") + 3


def test_twenty_turns_keep_the_system_message_and_read_only_what_is_new(server):
    chat = Chat(server, "Twenty turns.")
    chat.say("hello")
    for turn in range(19):
        reply = chat.say(text := f"question {turn}")
        # The last sampled token, and the two that close its message.
        assert read(reply) == framed(text) + 3
        assert reply["cache"]["policy"]["first"] == len("system\nTwenty turns.\n") + 2
        assert reply["cache"]["kept_messages"][0] == 0
    assert reply["cache"]["kept_messages"] == [0, 38, 39, 40]
    assert reply["cache"]["evicted"] > 600
    chat.assert_fresh(reply)


@pytest.mark.parametrize(
    ("family", "policy"), [("llama", POLICY), ("llama", "h2o:budget=64"), ("gpt2", "sink:window=40")]
)
def test_a_cold_history_a_regenerated_reply_and_edits_equal_fresh_sessions(chat_model, family, policy):
    with serve(chat_model(family), skim=0, reuse_prefixes=False) as server:
        chat = Chat(server, policy=policy)
        for turn in range(8):
            chat.messages += [{"role": "user", "content": f"question {turn}"}, {"role": "assistant", "content": "yes"}]
        history = chat.messages
        chat.assert_fresh(cold := chat.say("the last"))
        assert cached(cold) == 0 and cold["usage"]["prompt_tokens"] > 3 * cold["cache"]["entries"]
        for text in ("the last", "an edit", "the last"):
            chat.messages = history
            chat.assert_fresh(reply := chat.say(text))
            assert read(reply) == framed(text)
        assert logprobs(reply) == logprobs(cold)
        assert reply["cache"] | {"restarts": 0} == cold["cache"] | {"restarts": 0}
        for kept in (7, 1):
            chat.messages = history[:kept]
            chat.assert_fresh(reply := chat.say("an earlier edit"))
            assert cached(reply) == 0
            chat.assert_fresh(reply := chat.say("and on"))
            assert read(reply) == framed("and on") + 3


@pytest.mark.parametrize("earlier", ["yes\n", "yes  ", " ", ""])
def test_space_at_the_end_of_an_earlier_reply_survives_regenerating(server, earlier):
    chat = Chat(server, f"Space {earlier!r}.", "sink:window=24")
    history = [*chat.messages, {"role": "user", "content": "well?"}, {"role": "assistant", "content": earlier}]
    for _ in range(2):
        chat.messages = history
        chat.assert_fresh(reply := chat.say("the last"))
    assert read(reply) == framed("the last")


def test_an_idle_chat_expires(model):
    with serve(model, expire_seconds=0.2) as server:
        assert Chat(server).say("hello")["cache"]["bytes"]
        wait_until(lambda: server.metric("cache_allocated_bytes") == 0)


def test_a_reply_whose_text_gives_other_tokens_is_continued_as_sampled(server):
    chat = Chat(server, "Halves.")
    chat.say("zero")  # with two exchanges, an edit is known to be this user's
    chat.bias = {chat.tokenizer.encode("\u4f60")[0]: 100} | {chat.tokenizer.encode("a")[0]: 100}
    first = chat.say("one", temperature=50, seed=1, max_tokens=20)
    assert len(chat.tokenizer.encode(chat.messages[-1]["content"])) != 20
    assert cached(chat.say("two")) == first["cache"]["position"] - 1
    chat.messages = chat.messages[:-2]
    assert cached(chat.say("two, edited")) == first["cache"]["position"] + 2  # from its checkpoint


def test_a_reply_that_ended_by_itself_is_not_closed_twice(server):
    chat = Chat(server, "Ends.")
    assert chat.say("one", logit_bias={2: 100})["choices"][0]["finish_reason"] == "stop"
    chat.assert_fresh(chat.say("two"))


def test_chats_that_begin_alike_stay_apart(server):
    one, other = Chat(server, "Alike."), Chat(server, "Alike.")
    for turn in range(4):
        for name, chat in (("one", one), ("other", other)):
            chat.assert_fresh(reply := chat.say(text := f"{name} {turn}" if turn > 1 else "the same"))
            assert not turn or read(reply) <= framed(text) + 3


def test_a_regenerated_first_reply_reuses_whole_blocks_since_it_could_be_another_users(server):
    first, again = (Chat(server, "Once upon a time.").say("hello " * 5) for _ in range(2))
    assert cached(again) == 64 < first["usage"]["prompt_tokens"] - 1


def test_one_history_continued_by_many_at_once(server):
    start = Chat(server, "Many.")
    start.say("hello")

    def go_on(number):
        chat = Chat(server)
        chat.messages = start.messages
        for turn in range(3):
            chat.assert_fresh(chat.say(f"{number} {turn}"))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(go_on, range(6)))


def test_only_the_same_key_and_resolved_policy_match(model):
    with serve(model, api_key=["one", "two"]) as server:
        chat = Chat(server, headers={"Authorization": "Bearer one"})
        first = chat.say("hello")["cache"]["policy"]
        history = chat.messages
        for key, policy, matches in [("two", POLICY, False), ("one", "sink:window=65", False), ("one", first, True)]:
            chat.messages, chat.options = history, {"headers": {"Authorization": f"Bearer {key}"}}
            assert (cached(chat.say("again", policy=policy)) > 0) == matches


def test_a_refused_turn_leaves_the_chat_whole(server):
    chat = Chat(server, "Refused.", "full")
    chat.say("one")
    chat.say("two")
    for messages in (chat.messages, chat.messages[:-2]):
        body = chat.body(messages=[*messages, {"role": "user", "content": "x" * 600}])
        error = server.post("/v1/chat/completions", json=body).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    chat.assert_fresh(reply := chat.say("three"))
    assert read(reply) == framed("three") + 3


def test_a_client_that_left_goes_on_with_the_part_that_it_got(server):
    chat = Chat(server, "Left.", "sink:window=24")
    chat.say("one")
    chat.messages.append({"role": "user", "content": "two"})
    with server.stream("POST", "/v1/chat/completions", json=chat.body(stream=True, max_tokens=60_000)) as response:
        part, _ = (chunk["choices"][0]["delta"]["content"] for chunk in islice(events(response), 2))
    wait_until(lambda: server.metric("num_requests_running") == 0)
    chat.messages.append({"role": "assistant", "content": part})
    chat.assert_fresh(reply := chat.say("three"))
    assert read(reply) == framed("two") + len(part) + 2 + framed("three")


def test_the_checkpoint_is_counted_and_is_dropped_before_any_cache(model):
    with serve(model, reuse_prefixes=False) as server:
        Chat(server).say("x" * 200)
        (resident,) = server.service.memory.residents
        cache, checkpoint = (each.nbytes for each in resident.session.snapshots)
        assert server.metric("cache_allocated_bytes") == cache + checkpoint
    with serve(model, cache_memory=3 * cache + checkpoint - 1, reuse_prefixes=False) as server:
        one, other = Chat(server, "Be first."), Chat(server, "Be other.")
        one.say("x" * 200)
        other.say("x" * 200)
        assert [resident.session.checkpoint is None for resident in server.service.memory.residents] == [True, False]
        one.assert_fresh(reply := one.say("more"))
        assert read(reply) == framed("more") + 3


@pytest.mark.parametrize("bound", [(chats, "MOST_CHATS", 3), (session_logs, "MOST_BYTES", 30_000)])
def test_chats_are_bounded_and_the_oldest_go(model, monkeypatch, bound):
    monkeypatch.setattr(*bound)
    with serve(model) as server:
        held = [Chat(server, f"Chat {number}.") for number in range(6)]
        for chat in held:
            chat.say("hello")
        assert server.metric("sessions") == 3
        assert cached(held[-1].say("again")) > 0
        held[0].assert_fresh(reply := held[0].say("again"))
        assert cached(reply) <= len("_system\nChat ")
        assert server.get("/sessions").json()["sessions"] == []


def test_recall_in_a_chat_whether_it_is_held_regenerated_or_cold(server, model):
    chat = Chat(server, "Recall.", "sink:window=128,recall=48")
    chat.say("My locker code is 48213.")
    for turn in range(5):
        assert chat.say(f"filler{turn} {'z' * turn}")["cache"]["recalled"] == []
    history = chat.messages
    with serve(model) as cold:
        replies = []
        for chat.server in (server, server, cold):
            chat.messages = history
            replies.append(chat.say("What is my locker code?"))
    ((start, stop),) = replies[0]["cache"]["recalled"]
    assert model.tokenizer.decode(chat.prompt[start:stop]) == "My locker code is 48213."
    assert all((logprobs(reply), reply["cache"]) == (logprobs(replies[0]), replies[0]["cache"]) for reply in replies)
    assert replies[0]["usage"]["prompt_tokens"] == len(chat.prompt)
