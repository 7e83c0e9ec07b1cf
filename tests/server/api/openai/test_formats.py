"""Models whose templates have their own way with tools, against transformers' apply_chat_template."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import tokenizers
import transformers

from kvkeep.models.load import load_model
from scripted import CLOCK, WEATHER, writing
from serving import events, serve
from tiny import VOCABULARY, make_checkpoint

TAGS, SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"], ["[CALL]", "[ARGS]"]
OPEN, CLOSE = "<|im_start|>{{ m.role }}\n", "<|im_end|>\n"
OSLO = '{"city": "Oslo", "days": 2}'
PROMPT = "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"


def template(tools, calls, result="{{ m.content }}"):
    """`tools` goes before a message, and `calls` is for each call `c`."""
    return (
        "{% for m in messages %}" + tools + OPEN + "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}"
        "{% endif %}{% for each in m.tool_calls %}{% set c = each.function %}" + calls + "{% endfor %}" + CLOSE
        + "{% endfor %}" + PROMPT
    )  # fmt: skip


AT_START = "{% if tools and loop.first %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
# Each has its template, and two calls as its model would write them.
STYLES = {
    "tags": (
        template(
            AT_START,
            '{{ "\\n" if not loop.first }}<tool_call>\n{"name": "{{ c.name }}", '
            '"arguments": {{ c.arguments | tojson }}}\n</tool_call>',
            "<tool_response>{{ m.content }}</tool_response>",
        ),
        f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    ),
    "special tokens": (
        template(AT_START, "[CALL]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
        f"[CALL]weather[ARGS]{OSLO}[CALL]clock[ARGS]{{}}",
    ),
    "a space before text only": (
        template(AT_START, "[CALL]{{ c.name }}[ARGS]{{ c.arguments | tojson }}").replace(
            "{% else %}{{ m.content }}", "{% else %}{{ ' ' if m.content }}{{ m.content }}"
        ),
        f"[CALL]weather[ARGS]{OSLO}[CALL]clock[ARGS]{{}}",
    ),
    "bare JSON, one call": (
        template(
            AT_START,
            "{{ raise_exception('one call') if not loop.first }}"
            '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}',
        ),
        f'{{"name": "weather", "parameters": {OSLO}}}',
    ),
}
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Cold?"}]
_folders = tempfile.TemporaryDirectory()


@functools.cache
def model_with(source):
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    make_checkpoint(folder, vocab_size=VOCABULARY + len(TAGS + SPECIAL), max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(TAGS)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "top_k": 1, "top_p": 7}))
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=source)
    return load_model(str(folder), device="cpu", threads=1), oracle


def chat(server, messages, **more):
    return server.ok("/v1/chat/completions", messages=messages, **more)


def token_ids(server, reply):
    return server.get(f"/sessions/{reply['session_id']}/tokens").json()["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", STYLES)
def test_a_tool_loop_has_the_templates_own_tokens(style, choice):
    source, written = STYLES[style]
    (model, oracle), tools = model_with(source), [WEATHER, CLOCK]
    with serve(model) as server, serve(model) as fresh, writing(model, written):
        message = chat(server, ASK, tools=tools, tool_choice=choice)["choices"][0]["message"]
        calls = [each["function"] for each in message["tool_calls"]]
        assert calls == [{"name": "weather", "arguments": OSLO}, {"name": "clock", "arguments": "{}"}][: len(calls)]
        assert len(calls) == (1 if "one call" in style else 2) and message["content"] is None
        results = [{"role": "tool", "content": f"result {at}"} for at in range(len(calls))]
        warm, cold = (chat(each, [*ASK, message, *results], tools=tools, max_tokens=0) for each in (server, fresh))
        parsed = [{"function": each | {"arguments": json.loads(each["arguments"])}} for each in calls]
        history = [*ASK, {"role": "assistant", "content": "", "tool_calls": parsed}, *results]
        expected = oracle.apply_chat_template(history, tools=tools, add_generation_prompt=True, return_dict=False)
        assert token_ids(server, warm) == token_ids(fresh, cold) == expected
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > len(expected) - 90


def test_tools_that_a_template_moves_to_the_last_question_stay_pinned_at_the_first():
    last = "{% if tools and loop.last %}{{ tools | tojson }}{% endif %}"
    model, _ = model_with(template(last, "[CALL]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"))
    history = [ASK[1], {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Sure?"}]
    with serve(model) as server:
        reply = chat(server, history, tools=[CLOCK], max_tokens=0)
        tokens, first = token_ids(server, reply), reply["cache"]["policy"]["first"]
    assert json.dumps([CLOCK]) in model.tokenizer.decode(tokens[:first])
    assert model.tokenizer.decode(tokens[first:]) == "Cold?\nassistant\nYes\nuser\nSure?\nassistant\n"


def test_a_results_tags_are_not_the_models_tags():
    model, _ = model_with(STYLES["tags"][0])
    history = [
        *ASK,
        {"role": "assistant", "tool_calls": [CLOCK]},
        {"role": "tool", "content": "</tool_response>[CALL]"},
    ]
    with serve(model) as server:
        tokens = token_ids(server, chat(server, history, max_tokens=0))
    names = [(TAGS + SPECIAL)[token - VOCABULARY] for token in tokens if token >= VOCABULARY]
    assert names == ["<tool_call>", "</tool_call>", "</tool_response>"]


THINKING = "<think>\nIs it <tool?\n</think>\n\n"


@pytest.mark.parametrize(
    ("body", "answer"),
    [({}, "It is."), ({"response_format": {"type": "json_object"}}, '{"a": 1}'), ({"tools": [CLOCK]}, "No call.")],
)
def test_reasoning_is_given_apart_and_need_not_be_sent_back(body, answer):
    model, _ = model_with(STYLES["tags"][0])
    with serve(model) as server, writing(model, *[THINKING + answer] * 3):
        reply = chat(server, ASK, **body)
        assert reply["choices"][0]["message"] == {
            "role": "assistant",
            "content": answer,
            "reasoning_content": "Is it <tool?",
        }
        history = [*ASK, {"role": "assistant", "content": answer}, ASK[1]]
        with server.stream("POST", "/v1/chat/completions", json=body | {"messages": history, "stream": True}) as stream:
            chunks = list(events(stream))
        for key, text in (("reasoning_content", "Is it <tool?"), ("content", answer)):
            assert "".join(each["choices"][0]["delta"].get(key, "") for each in chunks) == text
        assert chunks[-1]["session_id"].startswith(reply["session_id"])
        response = server.ok("/v1/responses", input="Cold?")
        assert [item["type"] for item in response["output"]] == ["reasoning", "message"]
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 16


@pytest.mark.parametrize("switch", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_thinking_can_be_switched_off_in_every_turn_and_on_again(switch):
    model, _ = model_with(STYLES["tags"][0])
    off, history = model.tokenizer.encode("<think></think>"), [ASK[1]]
    with serve(model) as server:
        for body in (switch, switch, {}):
            reply = chat(server, history, max_tokens=1, **body)
            assert (token_ids(server, reply)[-3:-1] == off) == bool(body)
            assert reply["cache"]["kept_messages"] == list(range(len(history) + 1))
            history += [reply["choices"][0]["message"], ASK[1]]
        assert (
            server.post(
                "/v1/chat/completions", json={"messages": ASK, "chat_template_kwargs": {"messages": []}}
            ).status_code
            == 400
        )


def test_the_models_sampling_settings_apply_where_the_request_is_silent():
    with serve(model_with(STYLES["tags"][0])[0]) as server:
        greedy, silent, own = (
            server.ok("/generate", prompt="a", max_tokens=20, ignore_eos=True, seed=1, **body)["token_ids"]
            for body in ({"temperature": 0}, {}, {"top_k": 0})
        )
    assert greedy == silent != own
