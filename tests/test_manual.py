"""The manual against the real command line, schema and policies, and its examples against a real server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from pydantic import TypeAdapter

import kvkeep
from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.models.load import load_model
from kvkeep_server import cli, limits
from kvkeep_server.api.openai import completions
from kvkeep_server.settings import Settings
from paths import ROOT
from programs import need
from serving import serve
from tiny import CHATML, POLICIES, make_checkpoint

PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
TEXT = {name: path.read_text() for name, path in PAGES.items()}
FLAGS = {
    name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    for name, command in typer.main.get_command(cli.app).commands.items()
}
DESCRIBED_IN = {
    "bench": ["benchmarks.md"],
    "calibrate": ["fade.md"],
    "chat": ["chat.md"],
    "check": ["plugins.md"],
    "compare": ["compare.md", "recall.md"],
    "load": ["load-testing.md"],
    "serve": ["operating.md"],
    "study": ["study.md"],
    "train": ["study.md"],
}


def table(page, heading):
    """The cells of each row of the page's table whose first heading is this."""
    rows = re.search(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", TEXT[page], re.M)[1]
    return [row.split("|")[1:-1] for row in rows.splitlines()]


def quoted(*cells):
    return re.findall("`([^`]+)`", " ".join(cells))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT[page], re.S)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    with serve(load_model(folder, device="cpu", threads=1)) as client:
        yield client


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_and_flag_is_described_and_the_examples_use_real_ones(command):
    assert f"`kvkeep {command}`" in TEXT["README.md"]
    assert FLAGS[command] <= {flag for page in DESCRIBED_IN[command] for flag in re.findall("--[a-z-]+", TEXT[page])}
    lines = re.findall(rf"kvkeep {command} [^`\n]*", "\n".join(TEXT.values()).replace("\\\n", ""))
    assert set(re.findall(" (--[a-z-]+)", " ".join(lines))) <= FLAGS[command]


def test_the_settings_have_their_real_defaults():
    rows = table("operating.md", "flag")
    assert set(quoted(*(row[0] for row in rows))) == FLAGS["serve"]
    for flags, defaults, _ in rows:
        stated = quoted(defaults) if defaults.rstrip().endswith("`") else [None]
        for flag, value in zip(quoted(flags), stated, strict=True):
            field = Settings.model_fields[flag[2:].replace("-", "_")]
            assert (field.default or None) == ((value and TypeAdapter(field.annotation).validate_python(value)) or None)


def test_the_api_page_has_the_real_routes_and_fields(server):
    schema = server.get("/openapi.json").json()
    routes = {f"{method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods}
    assert set(quoted(*(row[0] for row in table("api.md", "route")))) == routes
    for heading, model in (("field", "GenerateBody"), ("in `cache`", "CacheReply")):
        fields = schema["components"]["schemas"][model]["properties"]
        assert set(quoted(*(row[0] for row in table("api.md", heading)))) == set(fields)


def test_the_api_page_has_the_real_errors_and_limits():
    source = "".join(path.read_text() for path in ROOT.glob("server/**/*.py"))
    raised = set(re.findall(r'Error(?:: )?\(\s*(\d+), "(\w+)"', source)) - {("499", "aborted")}
    stated = {
        (status, code)
        for row in table("api.md", "status")
        for status in re.findall(r"\d+", row[0])
        for code in quoted(row[1])
    }
    assert raised <= stated and {code for _, code in stated} == {code for _, code in raised}
    fixed = [value for name, value in vars(limits).items() if name.isupper()]
    real = [*fixed, completions.MOST_PROMPTS, completions.MOST_LOGPROBS]
    assert [int(row[1].replace(",", "")) for row in table("api.md", "of one request")] == real


def test_every_policy_is_described_and_every_spec_is_valid():
    assert re.findall(r"^\| `(\w+)` \|", TEXT["policies.md"].split("## Switching")[0], re.M) == [
        *["full", "window", "sink", "block", "budget", "first", "window", "stride"],
        *list(POLICIES.classes)[5:],
    ]
    specs = re.findall(rf"\b(?:{'|'.join(POLICIES.classes)}):(?:\w+=\w+,?)+(?![\w=,{{])", "\n".join(TEXT.values()))
    assert len(specs) > 10
    for spec in specs:
        POLICIES.parse(spec).resolve(8192)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[page]):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        headings = re.findall("^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page == "README.md" or f"{page})" in TEXT["README.md"]


def test_the_readmes_examples_run(server):
    need("curl")
    targets, *examples = blocks("README.md", "sh")
    for target in re.findall(r"^make (\w+)", targets, re.M):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
    commands = "".join(examples).replace("\\\n", "").replace("localhost:8000", server.url).splitlines()
    plain, first, second, chat = (
        subprocess.check_output(f"{command} --fail --noproxy '*'", shell=True, text=True) for command in commands
    )
    assert json.loads(plain)["cache"]["policy"]["name"] == "auto"
    assert json.loads(first)["usage"]["completion_tokens"] == 60
    *_, last, done = second.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["cache"]["entries"] == 24 and done == "data: [DONE]"
    assert json.loads(chat)["cache"]["policy"]["recall"] == 96


def test_the_openai_example_goes_on_from_its_cache(server):
    code = blocks("chat.md", "python")[0].replace("http://127.0.0.1:8000", server.url)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert int(printed.split()[-1]) > len("Answer briefly. What is a glacier?")


def test_the_document_guide_recalls_from_a_text_that_is_longer_than_the_context(server, tmp_path):
    filler = "".join(f"Nothing happened on day {day}. " for day in range(400))
    (tmp_path / "document.txt").write_text(f"{filler}Mr. Bingley has taken Netherfield Park. {filler}")
    code = blocks("documents.md", "python")[0].replace("http://127.0.0.1:8000", server.url)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert re.search(r"\[\[\d+, \d+\]", printed)


def test_the_agents_example_gives_a_typed_reply(server):
    code = blocks("agents.md", "python")[0].replace("http://127.0.0.1:8000", server.url)
    assert re.search(r"stars=[1-5] is_sarcastic=\w+$", subprocess.check_output([sys.executable, "-c", code], text=True))


@pytest.mark.parametrize("page", ["README.md", "library.md"])
def test_the_librarys_examples_run(server, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert blocks(page, "python")
    for code in blocks(page, "python"):
        exec(code.replace(DEFAULT_MODEL, str(server.service.model.folder)), {})
        assert capsys.readouterr().out


def test_the_library_page_has_every_public_name():
    members = [f"{kind.__name__}.{name}" for kind in (kvkeep.Runtime, kvkeep.Session) for name in vars(kind)]
    for name in (*kvkeep.__all__, *(name for name in members if "._" not in name)):
        assert f"`{name}" in TEXT["library.md"]
