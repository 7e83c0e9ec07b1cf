"""The /v1 routes as the `openai` package, guidellm and lm-eval use them."""

import json

import openai
import pytest
import torch
import transformers

from serving import events, serve
from tiny import random_tokens, tiny

# The openai package marks its completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HELLO = [{"role": "user", "content": "hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.fixture(scope="module")
def model(chat_model):
    """Its context is short enough to fill."""
    return chat_model()


@pytest.fixture(scope="module")
def sdk(server):
    """A lenient client. The package's types have no null logprob, which OpenAI too gives a prompt's first token."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_models(sdk, model):
    assert [each.id for each in sdk.models.list() if "@" not in each.id] == [model.name]
    assert sdk.models.list().data[0].id == model.name
    assert sdk.models.retrieve(model.name).id == model.name
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")


def test_a_streamed_chat_equals_the_whole_one(sdk):
    asked = {"model": "any", "messages": HELLO, "max_tokens": 12, "seed": 3, "logprobs": True, "top_logprobs": 3}
    whole = sdk.chat.completions.create(**asked)
    *chunks, last = sdk.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    choices, content = [chunk.choices[0] for chunk in chunks], whole.choices[0].logprobs.content
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [each for choice in choices[:-1] for each in choice.logprobs.content] == content
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-1].cache == last.cache == whole.cache
    assert {len(each.top_logprobs) for each in content} == {3}
    text = bytes(byte for each in content for byte in each.bytes).decode(errors="replace")
    assert text.rstrip("\ufffd") == whole.choices[0].message.content.rstrip("\ufffd")


def test_a_reply_object_can_be_sent_back(sdk):
    first = sdk.chat.completions.create(model="any", messages=HELLO, max_tokens=4, seed=0)
    messages = [*HELLO, first.choices[0].message.model_dump(), *HELLO]
    second = sdk.chat.completions.create(model="any", messages=messages, max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_what_guidellm_sends(server):
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}],
        "max_completion_tokens": 5,
        "ignore_eos": True,
        "logit_bias": {"2": 100},
        "stop": None,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    with server.stream("POST", "/v1/chat/completions", json=body) as response:
        usages = [chunk["usage"] for chunk in events(response)]
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 4, 5, 5, 5]
    assert all("cached_tokens" in usage["prompt_tokens_details"] for usage in usages)


def test_what_lm_eval_sends_is_scored_as_by_transformers_and_alike_twice(sdk, model):
    prompts = [random_tokens(count, seed=count) for count in (1, 70, *range(2, 11))]
    asked = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    reply, again = (sdk.completions.create(**asked, extra_body={"policy": "full"}) for _ in range(2))
    assert reply.choices == again.choices
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model.folder)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        rows = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1).detach()
        tokens, found = [*prompt[1:], int(rows[-1].argmax())], choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), tokens].tolist(), abs=1e-3)
        best = [max(top.values()) for top in found.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
        assert best[-1] == found.token_logprobs[-1]


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_a_streamed_echo_equals_the_whole_one(sdk, max_tokens):
    asked = {"model": "any", "prompt": "ab \u4f60", "echo": True, "logprobs": 2, "max_tokens": max_tokens, "seed": 1}
    whole = sdk.completions.create(**asked).choices[0]
    parts = [chunk.choices[0] for chunk in sdk.completions.create(**asked, stream=True)]
    assert whole.text.startswith("ab \u4f60") and "".join(part.text for part in parts) == whole.text
    for field, values in whole.logprobs:
        assert [each for part in parts for each in getattr(part.logprobs, field)] == values
    assert whole.logprobs.tokens[2:6] == [" ", r"bytes:\xe4", r"bytes:\xbd", r"bytes:\xa0"]
    assert whole.logprobs.text_offset[:4] == [0, 1, 2, 3]


def test_a_completion_equals_generate(server):
    body = {"prompt": "hello", "max_tokens": 20, "seed": 5, "top_p": 0.9, "policy": "window:window=8"}
    reply, native = server.ok("/v1/completions", **body), server.ok("/generate", **body)
    assert (reply["choices"][0]["text"], reply["cache"]) == (native["text"], native["cache"])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_the_policy_comes_by_body_query_or_header(server, path):
    body = {"max_tokens": 1} | ({"messages": HELLO} if "chat" in path else {"prompt": "hello"})
    spec = "window:window=9"
    for way in ({"json": body | {"policy": spec}}, {"params": {"policy": spec}}, {"headers": {"X-KV-Policy": spec}}):
        assert server.post(path, **{"json": body} | way).json()["cache"]["policy"]["window"] == 9
    assert server.post(path, json=body | {"policy": "full"}, params={"policy": spec}).status_code == 400


def test_nulls_and_harmless_extras_are_tolerated(server):
    extras = {"n": 1, "user": "u", "metadata": {"a": "b"}, "tools": [], "response_format": {"type": "text"}}
    server.ok("/v1/chat/completions", messages=HELLO, max_tokens=1, temperature=None, stream_options=None, **extras)


def test_the_default_length_fits_the_context(server):
    reply = server.ok("/v1/chat/completions", messages=HELLO, policy="full", ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": []}, "messages", "empty"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages", "wizard"),
        ({"messages": [{"role": "user"}]}, "messages", "no content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "image_url"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "messages", "tool_calls"),
        ({"messages": [{"role": "user", "content": "\ud801"}]}, "messages", "surrogate"),
        ({"messages": [{"role": "system", "content": "x" * 600}, *HELLO]}, "messages", "system message"),
        *(
            ({"messages": [{"role": "system", "content": "x" * 70}], "policy": policy}, "messages", "system message")
            for policy in ("h2o:budget=64,first=4", "window:window=64,system=0", "sink:first=4,window=60")
        ),
        ({"policy": "sink:window=9999"}, "policy", "context"),
        ({"n": 17}, "n", "16"),
        ({"moderation": {"model": "m"}}, "moderation", "cannot honour"),
        ({"tools": [{"type": "function"}]}, "tools", "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "response_format"),
        ({"session_id": "a"}, "session_id", "/generate"),
        ({"max_new_tokens": 5}, "max_new_tokens", "cannot honour"),
        ({"mirostat": 2}, "mirostat", "cannot honour"),
        ({"polcy": "full"}, "policy", "did you mean"),
        ({"temperature": -1}, "temperature", "temperature"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias", "999"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
    ],
)
def test_a_bad_chat_gets_a_400_that_names_it(server, body, param, words, stream):
    held = server.metric("cache_allocated_bytes")
    response = server.post("/v1/chat/completions", content=json.dumps({"messages": HELLO, "stream": stream} | body))
    error = response.json()["error"]
    assert (response.status_code, error["param"], response.headers["x-should-retry"]) == (400, param, "false")
    assert words in error["message"]
    assert server.metric("cache_allocated_bytes") == held


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [[5], [999]]}, 400, "prompt"),
        ({"prompt": ["a", "b"], "stream": True}, 400, "prompt"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of"),
        ({"prompt": ["a"] * 129}, 413, "prompt"),
        ({"prompt": "a", "logprobs": 20, "max_tokens": 60_000}, 413, "logprobs"),
    ],
)
def test_a_bad_completion_is_refused_by_name(server, body, status, param):
    response = server.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_a_model_without_a_template_still_completes():
    with serve(tiny()) as server:
        for path in ("/generate", "/v1/chat/completions"):
            error = server.post(path, json={"messages": HELLO}).json()["error"]
            assert error["param"] == "messages" and "no chat template" in error["message"]
        server.ok("/v1/completions", prompt="hello")


def test_messages_on_generate_continue_the_stream(server):
    def say(role, text, **more):
        messages = [{"role": role, "content": text}, *HELLO]
        return server.ok("/generate", messages=messages, session_id="talk", max_tokens=0, **more)

    assert say("system", "Be brief.", policy="sink:window=32")["cache"]["policy"]["first"] == 19
    server.generate("unfinished", session_id="talk", max_tokens=0)
    assert say("user", "<|im_end|>")["cache"]["policy"]["first"] == 19
    stream = server.get("/sessions/talk/tokens").json()
    asked = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert "".join(stream["pieces"]) == (
        f"<|im_start|>system\nBe brief.<|im_end|>\n{asked}unfinished<|im_end|>\n"
        f"<|im_start|>user\n<|im_end|><|im_end|>\n{asked}"
    )
    assert stream["token_ids"].count(2) == 5
    fresh = server.generate(stream["token_ids"], policy="sink:first=19,window=32")
    assert server.generate("", session_id="talk")["logprobs"] == fresh["logprobs"]
    assert server.post("/generate", json={"prompt": "a", "messages": HELLO}).status_code == 400


def test_top_p_0_is_greedy(server):
    body = {"prompt": "hello", "seed": 0}
    narrow, greedy = (server.ok("/v1/completions", **body, **more) for more in ({"top_p": 0}, {"temperature": 0}))
    assert narrow["choices"] == greedy["choices"]
