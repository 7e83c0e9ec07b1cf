"""`n` above 1."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving import serve, wait_until

ASK = [{"role": "user", "content": "A long question. " * 12}]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["sink:window=40", "fade:budget=48,recall=8"])
@pytest.mark.parametrize("length", [1, 12])
def test_each_choice_is_what_its_seed_gives_alone_and_the_prompt_is_read_once(model, policy, length):
    body = {"max_tokens": length, "ignore_eos": True, "policy": policy}
    with serve(model, reuse_prefixes=False) as server:
        for path, prompt in (
            ("/v1/chat/completions", {"messages": ASK}),
            ("/v1/completions", {"prompt": "long " * 40}),
        ):
            before = server.metric("prompt_tokens_total")
            reply = server.ok(path, n=4, seed=7, **body, **prompt)
            header = len("_assistant\n") if "chat" in path else 1
            assert 0 <= server.metric("prompt_tokens_total") - before - reply["usage"]["prompt_tokens"] <= 3 * header
            assert reply["usage"]["completion_tokens"] == 4 * length
            for index, choice in enumerate(reply["choices"]):
                assert choice == server.ok(path, seed=7 + index, **body, **prompt)["choices"][0] | {"index": index}


def test_streamed_choices_equal_whole_ones_and_a_chat_goes_on_from_any(sdk):
    body = {"model": "m", "n": 3, "seed": 3, "max_tokens": 10, "extra_body": {"ignore_eos": True}}
    whole, texts = sdk.chat.completions.create(messages=ASK, **body), ["", "", ""]
    for chunk in sdk.chat.completions.create(messages=ASK, stream=True, stream_options={"include_usage": True}, **body):
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    assert texts == [choice.message.content for choice in whole.choices] and chunk.usage.completion_tokens == 30
    later = sdk.chat.completions.create(messages=[*ASK, whole.choices[2].message, *ASK], **body)
    assert later.usage.prompt_tokens_details.cached_tokens >= len(ASK[0]["content"]) // 64 * 64


def test_a_prompt_past_the_context_has_openais_code(sdk, server):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.chat.completions.create(model="m@full", messages=[{"role": "user", "content": "a" * 4096}], n=2)
    assert caught.value.code == "context_length_exceeded"
    body = {"prompt": "a" * 4096, "max_tokens": 1, "policy": "full"}
    codes = [server.post(path, json=body).json()["error"]["code"] for path in ("/v1/completions", "/generate")]
    assert codes == ["context_length_exceeded", "invalid_input"]


def test_choices_that_fit_the_queue_all_run_and_more_are_refused_at_once(model):
    with serve(model, max_running=2, max_queue=4) as server:
        statuses = [server.post("/v1/completions", json={"prompt": "a", "n": n}).status_code for n in (6, 7)]
    assert statuses == [200, 400]


def test_every_choice_has_a_place_in_the_queue_from_the_start(model):
    body = {"prompt": "a", "n": 8, "max_tokens": 1}
    with serve(model, max_running=1, max_queue=20) as server, ThreadPoolExecutor(12) as pool:
        with server.endless():
            posts = [pool.submit(server.post, "/v1/completions", json=body) for _ in range(12)]
            wait_until(lambda: sum(each.done() for each in posts) == 10)
            assert server.metric("num_requests_waiting") == 16
        assert sorted(each.result().status_code for each in posts) == [200] * 2 + [429] * 10
        assert server.metric("num_requests_waiting") == 0
