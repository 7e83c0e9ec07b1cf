import subprocess

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from kvkeep_server import limits
from serving import KVKEEP, serve
from tiny import checkpoint, tiny

BAD_FIELDS = [
    ('"temperature": NaN', "temperature", "finite"),
    ('"temperature": 1e999', "temperature", "finite"),
    ('"temperature": -1', "temperature", "greater than or equal to 0"),
    ('"max_tokens": "3"', "max_tokens", "integer"),
    ('"max_tokens": true', "max_tokens", "integer"),
    ('"max_token": 3', "max_token", "unknown field"),
    ('"prompt": "a\\ud800"', "prompt", "lone surrogate"),
    ('"prompt": [5, -1]', "prompt", "prompt[1] is -1; token ids run from 0 to 258"),
    ('"prompt": [999999999]', "prompt", "token ids run"),
    ('"prompt": [99999999999999999999999]', "prompt", "token ids run"),
    ('"prompt": [5, "a"]', "prompt", "prompt[1]"),
    ('"prompt": 7', "prompt", "valid string or Input should be a valid list"),
    ('"stop": ""', "stop", "at least 1 character"),
    ('"stop": ["\\ud800"]', "stop", "lone surrogate"),
    ('"session_id": "../x"', "session_id", "pattern"),
    ('"session_id": "x\\n"', "session_id", "pattern"),
    ('"expect_position": 999', "expect_position", "not 999"),
    ('"policy": "lru"', "policy", "the known ones are auto, full, window, sink, block, h2o"),
    ('"policy": "\\ud800"', "policy", "unknown policy"),
    ('"policy": "sink:window=\\ud800"', "policy", "policy sink"),
    ('"policy": {"name": "sink", "\\ud800": 1}', "policy", "policy sink"),
    ('"policy": {"window": 4}', "policy", "no name"),
    ('"policy": "sink:widow=4"', "policy", "widow: Extra inputs are not permitted; its parameters: window"),
    ('"policy": "sink:16"', "policy", "has no value"),
    ('"policy": "sink:window=4,window=5"', "policy", "twice"),
    ('"policy": "window:window=0"', "policy", "greater than or equal to 1"),
    ('"policy": {"name": "window", "window": "4"}', "policy", "integer"),
    ('"policy": "block:start=3"', "policy", "size: Field required"),
    ('"policy": "window:window=513"', "policy", "context of 512"),
    ('"policy": "h2o:budget=8"', "policy", "first + window + stride is 9"),
    ('"policy": "sink:window=16,recall=9"', "policy", "use recall=8, or window=18"),
    (f'"policy": "full", "prompt": "{600 * chr(97)}"', "prompt", "a policy that evicts"),
]
PAST_LIMITS = [
    ({"max_tokens": limits.MAX_TOKENS + 1}, "max_tokens"),
    ({"prompt": [5] * (limits.PROMPT_TOKENS + 1)}, "prompt"),
    ({"prompt": "a" * (limits.PROMPT_CHARACTERS + 1)}, "prompt"),
    ({"prompt": "a" * limits.BODY_BYTES}, "body"),
    ({"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
    ({"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop"),
]


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_refused_turn_names_its_field_and_leaves_no_trace(client, stream):
    for name in ("refused", "spared"):
        client.generate("hello", session_id=name)
    for field, param, words in BAD_FIELDS:
        response = client.post(
            "/generate", content=f'{{"prompt":"x","session_id":"refused","stream":{stream},{field}}}'
        )
        error = response.json()["error"]
        assert (400 <= response.status_code < 500, error["param"], words in error["message"]) == (True, param, True), (
            error
        )
    assert client.metric("requests_total", outcome="refused") == len(BAD_FIELDS)
    one, other = (client.generate("again", session_id=name) for name in ("refused", "spared"))
    assert (one["logprobs"], one["cache"]) == (other["logprobs"], other["cache"])


def test_an_empty_prompt_does_not_create_a_session(shared_client):
    response = shared_client.post("/generate", json={"prompt": "", "session_id": "new"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    assert shared_client.get("/sessions/new").status_code == 404


def test_two_policies_or_session_ids_that_disagree(shared_client):
    response = shared_client.post("/generate?policy=full", json={"prompt": "a", "policy": "window:window=3"})
    assert "two policies, window:window=3 and full" in response.json()["error"]["message"]
    response = shared_client.post("/generate", json={"prompt": "a", "session_id": "a"}, headers={"X-Session-ID": "b"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "session_id")


@pytest.mark.parametrize("body", [{"prompt": "a"}, {"prompt": "abc", "policy": "sink:recall=4"}])
def test_what_score_refuses(shared_client, body):
    assert shared_client.post("/score", json=body).status_code == 400


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain", "application/json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_bodies_as_curl_and_windows_send_them(shared_client, kind, encoding):
    body = '{"prompt": "é",\r\n"max_tokens": 0}\r\n'.encode(encoding)
    response = shared_client.post("/generate", content=body, headers={"Content-Type": kind} if kind else {})
    assert response.json()["usage"]["prompt_tokens"] == 2


def test_a_web_page_cannot_post_a_form(shared_client):
    headers = {"Content-Type": "text/plain", "Origin": "https://example.com"}
    response = shared_client.post("/generate", content='{"prompt": "a"}', headers=headers)
    assert response.status_code == 422 and "application/json" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{'prompt': 1}", "line 1 column 2"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b"[1]", "JSON object"),
        (b"", "JSON object"),
    ],
)
def test_a_body_that_is_no_json_object(shared_client, body, words):
    response = shared_client.post("/generate", content=body)
    assert response.status_code in (400, 422) and words in response.json()["error"]["message"]


@pytest.mark.parametrize(("body", "param"), PAST_LIMITS, ids=[param for _, param in PAST_LIMITS])
def test_past_a_limit(shared_client, body, param):
    response = shared_client.post("/generate", json={"prompt": "a"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (413, param)


def test_a_body_of_unknown_length_is_limited_too(shared_client):
    assert shared_client.post("/generate", content=(b" " * 2**20 for _ in range(9))).status_code == 413


@pytest.mark.parametrize(("depth", "status"), [(limits.NESTING, 422), (limits.NESTING + 1, 413), (100_000, 413)])
def test_nesting(shared_client, depth, status):
    assert shared_client.post("/generate", content="[" * depth + "]" * depth).status_code == status


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_schemathesis_finds_no_server_error():
    with serve(tiny()) as client:
        client.generate("hello", session_id="0")
        operations = [
            found.ok()
            for found in schemathesis.openapi.from_dict(client.get("/openapi.json").json()).get_all_operations()
        ]
        assert len(operations) > 10
        for operation in operations:
            for mode in schemathesis.GenerationMode:
                # The other routes have no input that could be invalid.
                if operation.body or "/sessions/" in operation.path or mode.is_positive:
                    fuzz(client, operation.as_strategy(generation_mode=mode))


def fuzz(client, cases):
    quick = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}

    @settings(max_examples=12, suppress_health_check=list(HealthCheck), **quick)
    @given(case=cases)
    def no_server_error(case):
        response = case.call(base_url=client.url, timeout=120)
        assert response.status_code < 500, response.text

    no_server_error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "/no/such/folder"], "cannot load model '/no/such/folder'"),
        (["--policy", "lru"], "the known ones are"),
        (["--cache-memory", "lots"], "--cache-memory (KVKEEP_CACHE_MEMORY)"),
    ],
)
def test_a_bad_start_is_one_line(flags, words, tmp_path):
    command = [KVKEEP, "serve", "--model", checkpoint(), "--store", tmp_path / "s.db", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and words in result.stderr and len(result.stderr.splitlines()) == 1
