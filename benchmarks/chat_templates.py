"""Compares kvkeep's rendering with transformers' `apply_chat_template`, on every template in a folder.

    python benchmarks/chat_templates.py FOLDER [--only NAME ...] [--show]

FOLDER has .jinja files, such as llama.cpp's models/templates. Each template gets a tokenizer with one token for each
byte and for each tag in its text. Each chat is rendered whole, and also from the end of each reply on, as a session
renders it. The exit status is 1 if any of these differs.
"""

import argparse
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import tokenizers
import transformers

from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.rendering.renderer import Renderer
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.text.tokenizer import Tokenizer

Json = dict[str, Any]
TAG = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|</?(?:think|tool_call|tool_response|\w+_of_turn)>|\[/?[A-Z_]{4,}\]")
EQUAL, DIFFERENT = "equal", "different"
# The chats that cannot be compared, or in which kvkeep means to differ.
REFUSED, LOSSY = "transformers fails", "transformers drops text"
OWN_TOOLS = "kvkeep's own tool format"
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
    "hourly": {"type": "boolean", "description": "In detail."},
    "units": {"type": "array", "items": {"type": "string"}, "description": "Which."},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": parameters}}
    for name, parameters in [
        ("weather", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
        ("clock", {"type": "object", "properties": {}}),
    ]
]
CALLS = [("weather", {"city": "Troms\u00f8", "days": 2, "hourly": True, "units": ["C", "mm"]}), ("clock", {})]


class Chat(NamedTuple):
    name: str
    messages: list[Json]
    tools: list[Json] | None
    kwargs: Json


def said(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def step(*calls: tuple[str, Json], content: str = "", **more: Any) -> list[Json]:
    """Return a reply with these calls, and their results."""
    made = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [said("tool", f"Result of {each['function']['name']}", tool_call_id=each["id"]) for each in made]
    return [said("assistant", content, tool_calls=made, **more), *results]


def chats() -> Iterator[Chat]:
    question, answer, again = said("user", "Is it cold?"), said("assistant", "It is."), said("user", "And tomorrow?")
    thought = {"reasoning_content": "I should look."}
    plain = {
        "a question": [question],
        "two turns": [question, answer, again],
        "an old thought": [question, answer | thought, again],
    }
    loops = {
        "a call": [question, *step(CALLS[0])],
        "a call with text": [question, *step(CALLS[0], content="Let me see."), answer, again],
        "two calls at once": [question, *step(*CALLS)],
        "two steps with thoughts": [question, *step(CALLS[0], **thought), *step(CALLS[1], **thought)],
        "a second loop": [question, *step(CALLS[0]), answer, again, *step(CALLS[1], **thought)],
    }
    for tools, group in ((None, plain), (TOOLS, plain | loops)):
        for name, messages in group.items():
            for system in ([], [said("system", "Be brief.")]):
                for kwargs in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
                    title = ", ".join([name, *["tools"] * bool(tools), *["system"] * bool(system), str(kwargs)])
                    yield Chat(title, [*system, *messages], tools, kwargs)


class Comparison:
    """Both renderers for one template."""

    def __init__(self, file: Path, folder: Path) -> None:
        source = file.read_text("utf-8")
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(alphabet)}, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(["<s>", "</s>", *sorted(set(TAG.findall(source)))])
        inner.save(str(folder / "tokenizer.json"))
        # A template for tools is one of a list. The folder lacks the default one, so that is the same without tools.
        named = [
            {"name": "default", "template": "{% set tools = [] %}" + source},
            {"name": "tool_use", "template": source},
        ]
        config = {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": named if "tool_use" in file.name else source,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        model = SimpleNamespace(folder=folder, tokenizer=Tokenizer(folder, 10_000), end_tokens=frozenset())
        self.source, self.inner, self.renderer = source, inner, Renderer(cast(Model, model))
        self.oracle: Any = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **config)

    def for_transformers(self, message: Json) -> Json:
        """Give the reasoning to the template under the name that it reads."""
        if not (thought := message.get("reasoning_content")) or "reasoning_content" in self.source:
            return message
        if "block['thinking']" in self.source:
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
            return message | {"content": parts}
        return message | {"thinking": thought, "reasoning": thought}

    def compare(self, chat: Chat) -> tuple[str, str]:
        """Return the outcome, and what differs."""
        given = list(map(self.for_transformers, chat.messages))
        try:
            options = {"tools": chat.tools, "add_generation_prompt": True, "return_dict": False}
            expected = self.oracle.apply_chat_template(given, **options, **chat.kwargs)
        except Exception:
            return REFUSED, ""
        messages, text = read_messages(chat.messages), self.inner.decode(expected, False)
        # A template without a switch for thinking gets no such variable, or kvkeep would add an empty thought.
        kwargs = chat.kwargs if "enable_thinking" in self.source else {}
        settings: Json = {"template_kwargs": kwargs, "tools_json": json.dumps(chat.tools) if chat.tools else ""}
        try:
            whole = self.renderer.render(messages, **settings)
            tokens = list(whole.tokens)
            for count, place in enumerate(whole.places, 1):
                if tokens == expected and messages[count - 1].role == "assistant" and place.is_clean:
                    rest = self.renderer.render(messages[count:], tokens[place.end - 1], messages[:count], **settings)
                    tokens = [*tokens[: place.end], *rest.tokens]
        except InputError as error:
            return DIFFERENT, str(error)
        if tokens == expected:
            return EQUAL, ""
        own = self.inner.decode(tokens, False)
        if chat.tools and not self.renderer.tool_style.has_tools:
            return OWN_TOOLS, ""
        texts = [each.content for each in messages] + ["Troms"]
        if any(text.count(each) < own.count(each) for each in texts if each) or text.count("clock") < own.count(
            "clock"
        ):
            return LOSSY, ""
        start = len(os.path.commonprefix([text, own]))  # noqa: RUF071
        return DIFFERENT, f"after {text[max(0, start - 20) : start]!r}: {text[start:]!r:.90} is {own[start:]!r:.90}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="Take the files whose names contain one of these.")
    parser.add_argument("--show", action="store_true", help="Print each difference.")
    arguments, totals = parser.parse_args(), Counter[str]()
    files = [
        file for file in sorted(arguments.folder.glob("*.jinja")) if any(each in file.name for each in arguments.only)
    ]
    if not files:
        parser.error(f"{arguments.folder} has no such .jinja file")
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                comparison = Comparison(file, Path(folder))
            except InputError as error:
                print(f"{file.stem}: cannot render a plain chat ({error!s:.100})")
                continue
        outcomes = {chat.name: comparison.compare(chat) for chat in chats()}
        counts = Counter(outcome for outcome, _ in outcomes.values())
        totals += counts
        print(f"{file.stem}: {dict(counts.most_common())}", flush=True)
        for name, (outcome, difference) in outcomes.items():
            if arguments.show and outcome == DIFFERENT:
                print(f"    {name}: {difference:.300}")
    print(f"{len(files)} templates: {dict(totals.most_common())}")
    return int(totals[DIFFERENT] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
