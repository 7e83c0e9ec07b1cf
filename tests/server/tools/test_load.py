"""`kvkeep load`, against a real server and against a scripted one whose times and faults are known."""

import bisect
import contextlib
import http.server
import itertools
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from typer.testing import CliRunner

from chat_formats import FAMILIES, model_of
from kvkeep.errors import InputError
from kvkeep_server.cli import app
from kvkeep_server.metrics import TOKEN_SECONDS
from kvkeep_server.tools.load.thresholds import FIGURES
from paths import ROOT
from scripted import writing
from serving import KVKEEP, serve, wait_until
from tiny import tiny

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs/load-testing.md").read_text()
SINK, H2O = "sink:first=2,window=20", "h2o:budget=24"
TOKEN = 'data: {"text": "\u2028", "token_ids": [5], "entries": 1}\n\n'
DONE = 'data: {"done": true, "token_ids": [], "usage": {"prompt_tokens": 3}}\n\ndata: [DONE]\n\n'


@pytest.fixture
def load(tmp_path):
    """Runs the command in this process. Gives its result, with the JSON as `report`."""

    def run(url, *flags):
        path = tmp_path / "report.json"
        result = CliRunner().invoke(app, ["load", "--url", url, "--json", str(path), *map(str, flags)])
        result.report = json.loads(path.read_text()) if path.exists() else None
        return result

    return run


@contextlib.contextmanager
def scripted(answer):
    """`answer()` gives a turn's status, headers and body. The body's chunks are text to send, or seconds to wait."""

    class Handler(http.server.BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(*answer() if self.path == "/generate" else (200, {}, ['{"token_ids": [1, 2, 3]}']))

        def do_DELETE(self):
            self.reply(200, {}, [])

        def reply(self, status, headers, chunks):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                for chunk in chunks:
                    self.wfile.write(chunk.encode()) if isinstance(chunk, str) else time.sleep(chunk)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def error(message):
    return json.dumps({"error": {"message": message}})


def test_its_counts_and_its_median_agree_with_the_servers_metrics(tmp_path):
    # Large enough that a token takes longer than its delivery does.
    model = tiny(hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    with serve(model, api_key=["secret"]) as server:
        server.headers["Authorization"] = "Bearer secret"
        flags = f"--policy {SINK} --policy {H2O} --duration 2 --concurrency 2 --sessions 4 --turns 3 --prompt-tokens 9"
        files = ["--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"]
        command = [KVKEEP, "load", "--url", server.url, "--api-key", "secret", *flags.split(), *files]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        report = json.loads((tmp_path / "report.json").read_text())

        for spec, name in ((SINK, "sink"), (H2O, "h2o")):
            figures = report["policies"][spec]
            assert figures["prompt_tokens"] == server.metric("prompt_tokens_total", policy=name)
            assert figures["generated_tokens"] == server.metric("generation_tokens_total", policy=name)
            assert (figures["prompt_tokens"], figures["generated_tokens"]) == (
                9 * figures["finished"],
                48 * figures["finished"],
            )
            assert server.metric("cache_evicted_entries_total", policy=name) > 0
            assert spec in done.stdout
        assert report["all"]["turns"] == server.metric("requests_total", outcome="finished")

        below = [server.metric("inter_token_latency_seconds_bucket", le=str(float(le))) for le in TOKEN_SECONDS]
        theirs = bisect.bisect_left(below, server.metric("inter_token_latency_seconds_count") / 2)
        ours = bisect.bisect_left(TOKEN_SECONDS, report["all"]["per_token_seconds"]["p50"])
        assert abs(ours - theirs) <= 1

        assert server.get("/sessions").json()["sessions"] == []
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "secret" not in done.stdout + done.stderr + json.dumps(report)


def test_under_auto_it_says_whether_sessions_evicted_and_counts_fixed_state(load):
    model = tiny("qwen3_5")
    flags = ["--duration", 0.5, "--concurrency", 1, "--sessions", 1, "--prompt-tokens", 40, "--max-tokens", 2]
    with serve(model) as server:
        whole = load(server.url, *flags, "--turns", 1)
        assert "Nothing was evicted" in whole.stdout and whole.report["all"]["turns_past_budget"] == 0
        assert whole.report["all"]["largest_cache_bytes"] == 41 * model.backend.entry_bytes + model.backend.state_bytes
        small = load(server.url, *flags, "--policy", "auto:budget=256", "--max-tokens", 300, "--turns", 4)
        total = small.report["all"]
        assert "Nothing was evicted" not in small.stdout and total["turns_past_budget"] == total["finished"]


def test_in_a_chat_it_tells_thoughts_from_answers(load):
    model, _ = model_of("gpt-oss")
    with serve(model) as server, writing(model, *[FAMILIES["gpt-oss"].answer.format("Yes.")] * 1000):
        result = load(server.url, "--chat", "--duration", 0.2, "--concurrency", 1, "--max-tokens", 40)
        total = result.report["all"]
        assert total["reasoning_tokens"] == server.metric("reasoning_tokens_total") == 5 * total["finished"]
    assert total["first_token_seconds"]["p50"] <= total["first_answer_seconds"]["p50"] <= total["turn_seconds"]["p50"]
    assert "of them in thoughts" in result.stdout and "first of answer" in result.stdout


def test_the_answer_begins_after_the_thought_and_recalls_are_counted(load):
    thought, answer = (TOKEN.replace("{", f'{{"content": "{text}", ') for text in ("", "a"))
    cache = {"recalled": [[0, 4], [10, 15]], "recalled_in_reply": [{"at": 30, "spans": [[10, 15]]}]}
    done = DONE.replace('"usage"', f'"cache": {json.dumps(cache)}, "usage"')
    with scripted(lambda: (200, {}, [thought, 0.05, answer, done])) as url:
        total = load(url, "--duration", 0.1, "--concurrency", 1).report["all"]
    assert total["first_answer_seconds"]["p50"] >= 0.05
    assert (total["recalled_tokens"], total["reply_recalls"]) == (9 * total["finished"], total["finished"])


def test_a_session_has_its_turns_and_then_gives_way(load):
    with serve(tiny()) as server:
        flags = "--duration 0.5 --concurrency 1 --sessions 1 --turns 3 --prompt-tokens 4 --max-tokens 2"
        finished = load(server.url, *flags.split(), "--policy", "window:window=1").report["all"]["finished"]
        # A window of 1 evicts all of a session's 6 tokens a turn but two: the one kept and the one not yet read.
        assert finished > 3
        assert server.metric("cache_evicted_entries_total") == 6 * finished - 2 * -(-finished // 3)


def test_a_session_that_outgrows_full_is_counted_as_refused_and_replaced(load):
    with serve(tiny()) as server:
        flags = "--duration 1 --concurrency 1 --sessions 1 --policy full --prompt-tokens 300 --max-tokens 1"
        total = load(server.url, *flags.split()).report["all"]
        assert total["refused"] == server.metric("requests_total", outcome="refused") > 0
        assert total["finished"] - total["refused"] in (0, 1)
        assert server.get("/sessions").json()["sessions"] == []


def test_ctrl_c_reports_what_was_done_and_deletes_the_sessions():
    with serve(tiny()) as server:
        command = [KVKEEP, "load", "--url", server.url, "--duration", "30", "--concurrency", "3"]
        # A shell starts its background jobs with SIGINT ignored, and children inherit that.
        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            signal.signal(signal.SIGINT, earlier)
            wait_until(lambda: server.metric("requests_total", outcome="finished") > 5)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=20)[0]
        assert process.returncode == 130
        assert "turns finished" in output and "Traceback" not in output
        assert server.get("/sessions").json()["sessions"] == []


def test_at_a_rate_a_slow_server_gets_the_same_turns_and_their_wait_counts(load, monkeypatch):
    flags = ["--rate", 40, "--duration", 0.5]
    with scripted(lambda: (200, {}, [TOKEN, DONE])) as url:
        quick = load(url, *flags).report["all"]
    # With one connection the backlog forms in the client, where timing from the send would miss it.
    monkeypatch.setattr("kvkeep_server.tools.load.client.MOST_CONNECTIONS", 1)
    with scripted(lambda: (200, {}, [0.06, TOKEN, DONE])) as url:
        slow = load(url, *flags).report["all"]
    assert 12 <= quick["finished"] == slow["finished"] <= 30
    # The last but one turn was due within 0.5 s, and had to wait for all before it.
    assert slow["first_token_seconds"]["p99"] >= 0.06 * (slow["finished"] - 1) - 0.5 > 0.15


def test_every_way_that_a_turn_can_go_wrong_is_told_apart(load):
    answers = itertools.chain(
        [
            (200, {}, [TOKEN[:20], 0.01, TOKEN[20:], TOKEN, DONE]),
            (429, {}, [error("[bold]queue[/full] \x1b[2J")]),
            (503, {}, ["<html>"]),
            (413, {}, [error("too long")]),
            (500, {}, [error("broken")]),
            (200, {}, [TOKEN, f"event: error\ndata: {error('disk full')}\n\n"]),
            (200, {}, [TOKEN]),
            (200, {}, ["data: {oops\n\n"]),
            (200, {}, [TOKEN, 5]),
        ],
        itertools.repeat((429, {"Retry-After": "60"}, [error("wait")])),
    )
    with scripted(lambda: next(answers)) as url:
        result = load(url, "--concurrency", 2, "--duration", 2, "--timeout", 0.7, "--policy", "[/x]$_$")
    total = result.report["all"]
    assert [total[name] for name in ("finished", "overloaded", "refused", "failed")] == [1, 4, 1, 5]
    assert (total["prompt_tokens"], total["generated_tokens"], total["unfinished_share"]) == (3, 2, 10 / 11)
    assert result.report["problems"] == {
        "429: wait": 2,
        "429: [bold]queue[/full]  [2J": 1,
        "503: Service Unavailable": 1,
        "413: too long": 1,
        "500: broken": 1,
        "in mid-stream: disk full": 1,
        "the stream ended before the turn did": 1,
        "the stream is not kvkeep's": 1,
        "no full answer in 0.7 s": 1,
    }
    assert "[bold]queue[/full]" in result.stdout and "[/x]$_$" in result.stdout


@pytest.mark.parametrize(
    "flags, status",
    [
        ("--max failed=0 --min finished=1 --min first_token_seconds.p50=0.01", 0),
        ("--max failed=0 --max first_token_seconds.p50=0.005", 3),
        ("--min tokens_per_second=1e6", 3),
        ("--max per_token_seconds.p95=100", 3),  # one token has no gaps, so there is nothing to pass
    ],
)
def test_thresholds_set_the_exit_status(load, flags, status):
    with scripted(lambda: (200, {}, [0.01, TOKEN, DONE])) as url:
        result = load(url, "--duration", 0.1, "--concurrency", 1, *flags.split())
    assert result.exit_code == status
    assert ("MISSED" in result.stdout) == bool(status)


def test_a_run_in_which_nothing_finishes_fails_but_still_reports(load, tmp_path):
    with scripted(lambda: (500, {}, [])) as url:
        result = load(url, "--duration", 0.1, "--policy", "$_$", "--plot", tmp_path / "plot.svg")
    assert "no turn finished" in str(result.exception)
    assert result.report["all"]["turn_seconds"]["p50"] is None and (tmp_path / "plot.svg").exists()


def test_an_unreachable_server_gets_one_line_and_torch_is_not_imported():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        command = [sys.executable, "-X", "importtime", KVKEEP, "load", "--url", url]
        done = subprocess.run(command, capture_output=True, text=True)
    [line] = [line for line in done.stderr.splitlines() if line and not line.startswith("import time")]
    assert line.startswith(f"kvkeep: cannot reach {url}") and "kvkeep serve" in line
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"\| +httpx$", done.stderr, re.M) and not re.search(r"\| +torch$", done.stderr, re.M)


@pytest.fixture(scope="module")
def locked():
    with serve(tiny(), api_key=["secret"]) as server:
        server.headers["Authorization"] = "Bearer secret"
        yield server


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--policy sink --policy sinc", "unknown policy 'sinc'"),
        ("--api-key wrong", "set --api-key"),
        ("--api-key schlüssel", "printable ASCII"),
        ("--url {url}/v1", "not a ready kvkeep server"),
        ("--url 127.0.0.1", "not an HTTP address"),
        ("--url http://127.0.0.1:port", "Invalid port"),
        ("--chat", "no chat template"),
        ("--rate 1 --concurrency 1", "give one of them"),
        ("--max speed=1", "per_token_seconds.p95"),
        ("--max failed", "needs a plain number"),
        ("--min finished=nan", "needs a plain number"),
        ("--plot plot.bmp", ".png"),
        ("--json no/such/folder.json", "folder that exists"),
    ],
)
def test_bad_input_stops_it_with_the_cause(load, locked, flags, cause):
    result = load(locked.url, "--api-key", "secret", *flags.format(url=locked.url).split())
    assert isinstance(result.exception, InputError) and cause in str(result.exception)
    assert locked.get("/sessions").json()["sessions"] == []


def test_the_manual_names_every_flag_and_figure():
    flags = set(re.findall(r"--[a-z-]+", CliRunner().invoke(app, ["load", "--help"], env={"COLUMNS": "200"}).stdout))
    rows = "\n".join(line.split("|")[1] for line in MANUAL.splitlines() if line.startswith("| `"))
    assert set(re.findall(r"`(--[a-z-]+)", rows)) == flags - {"--help"}
    assert [figure for figure in FIGURES if f"`{figure.split('.')[0]}`" not in rows] == []
