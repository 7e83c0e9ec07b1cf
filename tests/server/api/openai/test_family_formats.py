"""Each family's thoughts and calls, through the server and the openai client. The oracle is `apply_chat_template`."""

import contextlib
import json
from unittest import mock

import openai
import pytest

from chat_formats import ARGUMENTS, AS_JSON, CALLS, FAMILIES, TOOLS, WRITTEN_JSON_CALLS, model_of
from front_end import user
from kvkeep.chat.rendering.tool_style import ToolStyle
from scripted import writing
from serving import serve

pytestmark = pytest.mark.slow
THINKERS = [name for name, family in FAMILIES.items() if family.thought]
RULE, QUESTION = {"role": "system", "content": "Be brief."}, user("Cold?")


class Chat:
    """A server with one family's model, and a client that checks every reply against the package's types."""

    def __init__(self, name, server):
        self.family, (self.model, self.oracle), self.server = FAMILIES[name], model_of(name), server
        options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
        self.sdk = openai.OpenAI(base_url=f"{server.url}/v1", **options)

    def reply(self, messages, written="", stream=False, **more):
        with writing(self.model, written):
            if not stream:
                return self.sdk.chat.completions.create(model="m", messages=messages, **more)
            more["stream_options"] = {"include_usage": True}
            with self.sdk.chat.completions.stream(model="m", messages=messages, **more) as events:
                return events.get_final_completion()

    def text(self, reply):
        return "".join(self.server.get(f"/sessions/{reply.session_id}/tokens").json()["pieces"])

    def rendered(self, messages, **more):
        return self.text(self.reply(messages, max_tokens=0, **more))

    def expected(self, messages, **more):
        return self.oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **more)

    def step(self, calls, thought=""):
        """A reply with calls and their results, as transformers takes them."""
        made = [
            {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        field = self.family.reasoning_field
        reasoning = {field: [{"type": "thinking", "thinking": thought}] if field == "content" else thought}
        reply = {"role": "assistant", "content": "", "tool_calls": made} | (reasoning if thought else {})
        return [reply, *results_of(reply)]


@pytest.fixture(scope="module")
def chat_of():
    with contextlib.ExitStack() as stack:
        chats = {}

        def chat_of(name):
            if name not in chats:
                chats[name] = Chat(name, stack.enter_context(serve(model_of(name)[0])))
                stack.enter_context(chats[name].sdk)
            return chats[name]

        yield chat_of


def results_of(reply):
    return [
        {"role": "tool", "content": f"Seen {each['function']['name']}", "tool_call_id": each["id"]}
        for each in reply["tool_calls"]
    ]


def calls_of(reply):
    made = reply.choices[0].message.tool_calls or []
    return [(each.function.name, json.loads(each.function.arguments)) for each in made]


def sent_back(reply, **more):
    """The message as a client may send it: without its reasoning, and with its arguments written another way."""
    calls = [
        {"id": f"own{index}", "function": {"name": name, "arguments": json.dumps(dict(reversed(arguments.items())))}}
        for index, (name, arguments) in enumerate(calls_of(reply))
    ]
    return {"role": "assistant", "content": reply.choices[0].message.content, "tool_calls": calls, **more}


def reads_nothing_again(reply, before):
    return reply.usage.prompt_tokens_details.cached_tokens == before.usage.total_tokens - 1


@pytest.mark.parametrize(("stream", "choice"), [(False, "required"), (True, "auto")])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_gives_typed_json_and_reads_nothing_twice(chat_of, name, stream, choice):
    chat, history = chat_of(name), [RULE, user(f"Cold, {choice}?")]
    family = chat.family
    first = chat.reply(
        history, family.thought + family.calls + family.ends[-1], stream, tools=TOOLS, tool_choice=choice
    )
    message = first.choices[0].message
    assert json.dumps(calls_of(first)) == json.dumps(CALLS[: family.call_count])
    assert (first.choices[0].finish_reason, message.content or None) == ("tool_calls", None)
    assert message.model_extra.get("reasoning_content") == ("Hm." if family.thought else None)

    history += [reply := sent_back(first), *results_of(reply)]
    second = chat.reply(history, family.answer.format("It is.") + family.ends[0], stream, tools=TOOLS)
    assert second.choices[0].message.content == "It is." and reads_nothing_again(second, first)
    history += [{"role": "assistant", "content": "It is."}, user("Sure?")]
    assert reads_nothing_again(chat.reply(history, family.ends[0], tools=TOOLS, max_tokens=1), second)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("LFM2", "Phi-4-mini", "Gemma 3")])
def test_a_loop_has_the_templates_text_whether_it_was_generated_or_sent(chat_of, name):
    chat, history = chat_of(name), [RULE, user("Generated?")]
    family, thought = chat.family, "Hm." if chat.family.thought else ""
    first = chat.reply(history, family.thought + family.calls + family.ends[-1], tools=TOOLS)
    reply, step = sent_back(first, reasoning_content=thought), chat.step(CALLS[: family.call_count], thought)
    assert chat.rendered([*history, reply, *results_of(reply)], tools=TOOLS) == chat.expected(
        [*history, *step], tools=TOOLS
    )
    reply["tool_calls"][0]["function"]["arguments"] = AS_JSON
    for start in ([RULE, user("Sent?")], [user("Sent, with no rule?")]):
        expected = chat.expected([*start, *step, *step], tools=TOOLS)
        assert chat.rendered(start + [reply, *results_of(reply)] * 2, tools=TOOLS) == expected
    plain = [RULE, user("Plain?"), {"role": "assistant", "content": "Yes."}, QUESTION]
    assert chat.rendered(plain) == chat.expected(plain)


@pytest.mark.parametrize("name", ["LFM2", "Phi-4-mini"])
def test_a_template_that_shows_no_calls_gets_them_in_its_models_format(chat_of, name):
    chat = chat_of(name)
    reply, *results = chat.step(CALLS)
    rule = RULE | {"tools": json.dumps([each["function"] for each in TOOLS])}
    expected = chat.expected(
        [rule, QUESTION, {"role": "assistant", "content": chat.family.calls}, *results], tools=TOOLS
    )
    assert chat.rendered([RULE, QUESTION, reply, *results], tools=TOOLS) == expected


TYPED = {"type": "function", "name": "weather", "parameters": ARGUMENTS}
COMPACT = json.dumps(ARGUMENTS, separators=(",", ":"), ensure_ascii=False)
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("Llama 3", json.dumps(TYPED, ensure_ascii=False)),
        ("Llama 3", f'{{"name":"weather","parameters":{COMPACT}}}'),
        ("Llama 3", json.dumps(TYPED, indent=4, ensure_ascii=False)),
        ("Llama 3", f'<|python_tag|>{{"name": "weather", "arguments": {AS_JSON}}}'),
        ("Phi-4-mini", f'functools[{{"name":"weather","arguments":{COMPACT}}}]'),
        ("gpt-oss", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{COMPACT}"),
        ("gpt-oss", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>analysis to=functions.weather<|message|>{COMPACT}"),
        ("LFM2", FAMILIES["LFM2"].calls.replace('"', "'").replace("True", "true").replace(", clock()", "")),
        ("Qwen3.5", "</think>" + FAMILIES["Qwen3.5"].calls.split("<tool_call>\n")[1].rstrip()),
    ],
)
def test_a_calls_other_spellings_are_calls_too(chat_of, name, written, choice):
    chat = chat_of(name)
    reply = chat.reply([QUESTION], written + chat.family.ends[0], tools=TOOLS, tool_choice=choice)
    assert calls_of(reply) == CALLS[:1] and reply.choices[0].message.content is None


def test_json_that_calls_no_tool_is_content(chat_of):
    written = '{"name": "Ada", "parameters": {}}'
    assert chat_of("Llama 3").reply([QUESTION], written, tools=TOOLS).choices[0].message.content == written


@pytest.mark.parametrize(
    ("name", "end", "closing"),
    [
        ("Llama 3", "<|eom_id|>", "}<|eom_id|><|start|>tool"),
        ("gpt-oss", "<|return|>", "}<|call|><|start|>functions.weather"),
        ("Gemma 4", "<turn|>", "<tool_call|><|tool_response>weather="),
    ],
)
def test_calls_that_end_in_another_end_token_are_closed_once(chat_of, name, end, closing):
    chat, history = chat_of(name), [user("Ended?")]
    first = chat.reply(history, chat.family.calls + end, tools=TOOLS)
    second = chat.reply([*history, reply := sent_back(first), *results_of(reply)], tools=TOOLS, max_tokens=1)
    assert closing in chat.text(second) and reads_nothing_again(second, first)


def test_the_token_that_ends_gpt_oss_s_reply_is_not_read_even_after_a_restart(tmp_path):
    model, history, body = model_of("gpt-oss")[0], [], {"session_id": "a", "policy": "sink:window=64,recall=30"}
    for question in ("One?", "Two?", "Three?"):
        with serve(model, store=str(tmp_path / "db")) as server:
            with writing(model, "<|channel|>final<|message|>Yes.<|return|>"):
                assert (
                    server.ok("/generate", messages=[user(question)], **body)["text"]
                    == "<|channel|>final<|message|>Yes."
                )
            text = "".join(server.get("/sessions/a/tokens").json()["pieces"])
        expected = model_of("gpt-oss")[1].apply_chat_template([*history, user(question)], tokenize=False)
        assert text == f"{expected}<|channel|>final<|message|>Yes.<|return|>"
        history += [user(question), {"role": "assistant", "content": "Yes."}]


def test_sessions_that_were_stored_with_kvkeeps_own_format_go_on_in_the_models(chat_of, tmp_path):
    chat, store = chat_of("Phi-4-mini"), str(tmp_path / "db")
    history = [RULE, user("Stored? " * 130)]  # long enough for a chat to be stored
    with (
        mock.patch("kvkeep.chat.rendering.renderer.find_tool_style", return_value=ToolStyle()),
        serve(chat.model, store=store) as server,
        writing(chat.model, *[WRITTEN_JSON_CALLS] * 2),
    ):
        made = server.ok("/v1/chat/completions", messages=history, tools=TOOLS)
        server.ok("/generate", session_id="a", messages=history, tools=TOOLS, max_tokens=500)
    whole = [*history, reply := made["choices"][0]["message"], *results_of(reply)]
    expected = chat.rendered(whole, tools=TOOLS) + chat.family.calls + "<|end|>"
    with serve(chat.model, store=store) as server, writing(chat.model, *[chat.family.calls] * 2):
        assert server.get(f"/sessions/{made['session_id']}").status_code == 200
        chat_id = server.ok("/v1/chat/completions", messages=whole, tools=TOOLS)["session_id"]
        server.ok("/generate", session_id="a", messages=results_of(reply), max_tokens=500)
        for id in (chat_id, "a"):
            assert "".join(server.get(f"/sessions/{id}/tokens").json()["pieces"]) == expected


@pytest.mark.parametrize(
    ("body", "written", "answer"),
    [
        ({"stop": ["STOP", "m", "lo", "thin"]}, "It is. STOP", "It is. "),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', '{"a": 1}'),
        ({"tools": TOOLS, "tool_choice": "none"}, "No call.", "No call."),
    ],
)
@pytest.mark.parametrize("name", THINKERS)
def test_stops_and_schemas_apply_to_the_answer_alone(chat_of, name, body, written, answer):
    chat = chat_of(name)
    message = chat.reply([QUESTION], chat.family.answer.format(written), stream=True, **body).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", answer)


@pytest.mark.parametrize("name", THINKERS)
def test_a_reply_that_is_cut_anywhere_shows_no_special_token_and_can_be_sent_back(chat_of, name):
    chat = chat_of(name)
    written = chat.family.thought + chat.family.calls
    for length in (1, 4, 13, 20, 60):
        message = chat.reply([QUESTION], written, tools=TOOLS, max_tokens=length).choices[0].message
        assert not any(each in (message.content or "") for each in [*chat.family.special, "analysis", "thought", "to="])
        assert all(AS_JSON.startswith(each.function.arguments) for each in message.tool_calls or [])
    assert "Again?" in chat.rendered([user("Cut?"), message, user("Again?")], tools=TOOLS)


def test_text_that_announces_a_call_is_content_and_is_never_lost(chat_of):
    for name, announcement in (("gpt-oss", f"<|channel|>commentary<|message|>Wait.{NEXT}"), ("Gemma 4", "Wait.")):
        chat = chat_of(name)
        first = chat.reply([user("Said?")], chat.family.thought + announcement + chat.family.calls, tools=TOOLS)
        assert first.choices[0].message.content == "Wait." and calls_of(first)[0] == CALLS[0]
        reply = sent_back(first, reasoning_content="Hm.")
        # The second result is an edit of the first, after a reply that the server has only been sent.
        for question, result in (("Said?", "a"), ("Told?", "a"), ("Told?", "b")):
            results = [each | {"content": result} for each in results_of(reply)]
            text = chat.rendered([user(question), reply, *results], tools=TOOLS)
            assert text.count("Wait.") == text.count("Hm.") == 1
            assert text.endswith(("<|start|>assistant", "<tool_response|>", "<|turn>assistant\n"))


def test_gpt_oss_gets_an_effort_that_it_knows_and_tools_that_it_can_show(chat_of):
    chat = chat_of("gpt-oss")
    assert "Effort: high<|end|>" in chat.rendered([QUESTION], reasoning_effort="xhigh")
    off = chat.reply([QUESTION], "<|channel|>final<|message|>Yes.", reasoning_effort="none")
    assert off.choices[0].message.content == "Yes."
    assert "Effort: low" in chat.text(off) and f"{ANALYSIS}{NEXT}<|channel|>final" in chat.text(off)
    assert "bare: <|end|>" in chat.rendered([QUESTION], tools=[{"type": "function", "function": {"name": "bare"}}])
    started = chat.reply([user("Go on?"), {"role": "assistant", "content": "It"}], " is.", tools=TOOLS)
    assert started.choices[0].message.content == " is."


@pytest.mark.parametrize("name", ["gpt-oss", "Llama 3"])
def test_several_calls_are_sent_one_by_one_to_a_template_that_takes_one(chat_of, name):
    chat = chat_of(name)
    expected = chat.expected([QUESTION, *chat.step(CALLS[:1]), *chat.step(CALLS[1:])], tools=TOOLS)
    assert chat.rendered([QUESTION, *chat.step(CALLS)], tools=TOOLS) == expected


def test_a_response_takes_its_reasoning_back(chat_of):
    chat = chat_of("Qwen3.5")
    tools = [{"type": "function"} | each["function"] for each in TOOLS]
    with writing(chat.model, chat.family.thought + chat.family.calls):
        output = chat.sdk.responses.create(model="m", input="Respond?", tools=tools).output
    assert [each.type for each in output] == ["reasoning", "function_call", "function_call"]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": f"Seen {each.name}"} for each in output[1:]
    ]
    response = chat.sdk.responses.create(
        model="m", input=[user("Other?"), *output, *results], tools=tools, max_output_tokens=1
    )
    assert chat.text(response).startswith(chat.expected([user("Other?"), *chat.step(CALLS, "Hm.")], tools=TOOLS))


@pytest.mark.parametrize("name", ["Gemma 3", "Gemma 4", "Ministral 3", "Qwen3.5", "gpt-oss"])
@pytest.mark.parametrize("roles", ["uu", "sdu", "au", "uaau", "uasu", "uaus", "uctu", "ucu", "uatu", "sa"])
def test_roles_in_any_order_get_a_reply_and_all_their_text_is_read(chat_of, name, roles):
    names = {"u": "user", "s": "system", "d": "developer", "a": "assistant", "c": "assistant", "t": "tool"}
    chat, texts = chat_of(name), [f"({roles} {index})" for index in range(len(roles))]
    messages = [{"role": names[role], "content": text} for role, text in zip(roles, texts, strict=True)]
    if "c" in roles:
        messages[1] = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": texts[1]}}]}
    text = chat.rendered(messages)
    places = list(map(text.index, texts))
    assert places == sorted(places)


def test_gemma_3_gets_messages_in_a_row_as_one_whether_they_come_together_or_not(chat_of):
    chat = chat_of("Gemma 3")
    messages = [RULE, {"role": "developer", "content": "Be kind."}, user("One"), user("Two")]
    expected = chat.expected([RULE | {"content": "Be brief.\n\nBe kind."}, user("One\n\nTwo")])
    assert chat.rendered(messages) == expected
    for message in messages:
        chat.server.ok("/generate", session_id="row", messages=[message], max_tokens=0)
    assert "".join(chat.server.get("/sessions/row/tokens").json()["pieces"]) == expected
