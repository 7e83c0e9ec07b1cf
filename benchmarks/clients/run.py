"""Run real clients against kvkeep, and compare the tokens that each turn reads with those that are new.

npm install @anthropic-ai/claude-code @openai/codex opencode-ai ai @ai-sdk/openai @ai-sdk/anthropic zod
python benchmarks/clients/run.py TOKENIZER_JSON node_modules [CLIENT...]

The server has default settings. Its model is tiny and random, with SmolLM2's tokenizer, and a script chooses its
replies: a thought and a call that reads a file, and then a thought and an answer from that file. `aider` and `rg` must
be on the PATH, or OpenCode would download the latter. Each client gets a temporary home and working folder.
"""

import argparse
import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
from setups import AGENTS, CONTEXT, Agent

from kvkeep.backends.base import Floats
from kvkeep.engine.plan import Generation
from kvkeep.engine.writer import Token, Writer
from kvkeep.models.load import Model, load_model
from kvkeep.session.events import Done
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan
from kvkeep.session.state import State

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from scripted import call
from serving import serve
from tiny import CHATML, make_checkpoint

EDITING_TURNS = (3, 7)  # in which a client without tools gets a new main.py
CODE = "".join(f"def times_{factor}(number):\n    return {factor} * number\n\n\n" for factor in range(20))


@dataclass
class Counts:
    """The sums over some requests."""

    requests: int = 0
    read: int = 0
    new: int = 0
    prompt: int = 0  # of the last one


@dataclass
class Script:
    """Chooses the model's replies, and counts what their requests read."""

    agent: Agent
    folder: Path
    turn: int = 0
    main: dict[int, Counts] = field(default_factory=dict)  # by turn
    side: Counts = field(default_factory=Counts)  # titles and commit messages
    warnings: set[str] = field(default_factory=set)
    last: State = field(default_factory=State)

    def is_main(self, state: State) -> bool:
        return bool(state.setup.tools) if self.agent.read else len(state.transcript) > 3

    def reply(self, plan: ReplyPlan) -> str:
        thought = f"<think>\nThis is turn {self.turn}, and I should look at the note.\n</think>\n\n"
        thought *= bool(plan.form.thought and plan.form.thought.state != "off")
        if not self.is_main(plan.state):
            return f"{thought}Notes and words"
        if not self.agent.read:
            edit = f"\n\nmain.py\n```\n{CODE}print({self.turn})\n```\n" * (self.turn in EDITING_TURNS)
            return f"{thought}It is {word_of(self.turn)}.{edit}"
        results = "".join(each.content for each in plan.state.transcript.messages if each.role == "tool")
        if found := re.search(rf"Note {self.turn} has (\w+)", results):
            return f"{thought}It is {found[1]}."
        name, arguments = self.agent.read(self.folder / f"note{self.turn}.txt")
        return thought + call(name, json.dumps(arguments))

    def count(self, plan: ReplyPlan, after: State, done: Done) -> None:
        is_main = self.is_main(plan.state)
        counts = self.main.setdefault(self.turn, Counts()) if is_main else self.side
        counts.requests, counts.read = counts.requests + 1, counts.read + done.prompt.read
        counts.new += new_tokens(self.last if is_main else State(), plan.state, done.prompt.total)
        counts.prompt, self.last = done.prompt.total, after if is_main else self.last
        self.warnings |= set(done.cache.warnings or ())


def word_of(turn: int) -> str:
    return f"word{turn * 37}"


def new_tokens(before: State, state: State, length: int) -> int:
    """Count a prompt's tokens, apart from those of messages that the last request or its reply had anywhere."""
    unchanged = Counter(before.transcript.fingerprints.tolist())
    starts = [0, *(place.start for place in state.transcript.places[1:]), state.transcript.end]
    for fingerprint, (start, end) in zip(state.transcript.fingerprints.tolist(), pairwise(starts), strict=True):
        has_other_tools = not start and state.setup.tools != before.setup.tools  # they are in the first message
        if unchanged[fingerprint] and not has_other_tools:
            unchanged[fingerprint] -= 1
            length -= end - start
    return length


@contextlib.contextmanager
def following(model: Model, script: Script) -> Iterator[None]:
    """Make the model write the script's replies, by raising one logit in each step."""
    begin, finish, begin_writer, write = ReplyStream.__init__, ReplyStream.finish, Writer.__init__, Writer.write
    texts, wanted = dict[int, str](), dict[Writer, Iterator[int]]()

    def plan_text(stream: ReplyStream, plan: ReplyPlan, *rest: Any) -> None:
        texts[id(plan.turn.generation)] = script.reply(plan)
        begin(stream, plan, *rest)

    def take_text(writer: Writer, model: Model, generation: Generation, *rest: Any) -> None:
        wanted[writer] = iter(model.tokenizer.encode(texts.pop(id(generation), "")))
        begin_writer(writer, model, generation, *rest)

    def write_text(writer: Writer, logits: Floats) -> Token:
        logits = logits.copy()
        logits[next(wanted[writer], max(model.end_tokens))] = 1000
        return write(writer, logits)

    def count(stream: ReplyStream, after: State, *rest: Any) -> Done:
        script.count(stream.plan, after, done := finish(stream, after, *rest))
        return done

    with (
        mock.patch.multiple(ReplyStream, __init__=plan_text, finish=count),
        mock.patch.multiple(Writer, __init__=take_text, write=write_text),
    ):
        yield


def thinking_model(folder: Path, tokenizer_file: str, context: int) -> Model:
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    tokenizer.add_tokens(["<think>", "</think>"])
    make_checkpoint(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=context)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{# <think> </think> #}" + CHATML}))
    return load_model(str(folder), device="cpu", threads=1)


def set_up(root: Path, agent: Agent, node_modules: Path) -> dict[str, str]:
    """Fill the client's home and its working folder, and return its whole environment."""
    files = {f"home/{name}": text for name, text in agent.files.items()} | {"work/main.py": CODE, "tmp/.keep": ""}
    files |= {f"work/note{turn}.txt": f"Note {turn} has {word_of(turn)}.\n{CODE}" for turn in range(1, agent.turns + 1)}
    files["home/.gitconfig"] = "[user]\nname = A\nemail = a@example.com\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "node_modules").symlink_to(node_modules)
    folders = {"HOME": str(root / "home"), "PWD": str(root / "work"), "TMPDIR": str(root / "tmp")}
    environment = agent.environment | folders | {"PATH": f"{os.environ['PATH']}:{node_modules / '.bin'}"}
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run(["git", *arguments], cwd=root / "work", env=environment, check=True, capture_output=True)
    return environment


@contextlib.contextmanager
def noting_errors() -> Iterator[list[str]]:
    """Collect kvkeep's warnings, and the lines of its log for the requests that it refused or failed."""
    errors, logger, handler = list[str](), logging.getLogger("kvkeep"), logging.Handler()

    def note(record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or re.search(r"' [45]\d\d ", record.getMessage()):
            errors.append(record.getMessage())

    logger.setLevel(logging.INFO)
    with mock.patch.object(handler, "emit", note), mock.patch.object(logger, "handlers", [handler]):
        yield errors


def run(model: Model, name: str, node_modules: Path) -> bool:
    """Print one client's table. Return whether it gave every answer, with no error from kvkeep."""
    with tempfile.TemporaryDirectory() as folder, serve(model) as server:
        agent, root = AGENTS[name](server.url), Path(folder).resolve()
        script, environment = Script(agent, root / "work"), set_up(root, agent, node_modules)
        print(f"\n{name}\nturn | requests | last prompt | new | read", flush=True)
        with following(model, script), noting_errors() as errors:
            for script.turn in range(1, agent.turns + 1):
                command = [agent.program, *agent.arguments(script.turn, f"Which word has note {script.turn}?")]
                ran = subprocess.run(
                    command, cwd=script.folder, env=environment, input="", capture_output=True, text=True, timeout=300
                )
                if ran.returncode or word_of(script.turn) not in ran.stdout or errors:
                    print("failed:", *errors, ran.stdout[-2000:], ran.stderr[-2000:], sep="\n")
                    return False
                counts = script.main[script.turn]
                print(script.turn, counts.requests, counts.prompt, counts.new, counts.read, sep=" | ", flush=True)
        print(f"side requests: {script.side.requests}, which read {script.side.read} tokens of {script.side.new}")
        print("no errors", *(f"warning: {each}" for each in sorted(script.warnings)), sep="\n")
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("node_modules", type=Path)
    parser.add_argument("clients", nargs="*", default=list(AGENTS), help=", ".join(AGENTS))
    parser.add_argument("--context", type=int, default=CONTEXT, help="the model's. Past it, a chat evicts.")
    flags = parser.parse_args()
    if unknown := set(flags.clients) - set(AGENTS):
        parser.error(f"there is no client {unknown.pop()!r}; choose from {', '.join(AGENTS)}")
    with tempfile.TemporaryDirectory() as folder:
        model = thinking_model(Path(folder), flags.tokenizer, flags.context)
        passed = [run(model, name, flags.node_modules.resolve()) for name in flags.clients]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
