"""A model's chat template. It is untrusted code, so it runs in jinja2's sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvkeep.errors import InputError
from kvkeep.models.tensors import read_json
from kvkeep.text.thought import Thought

THOUGHT_MARKS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class _Generation(Extension):
    """Accepts the `{% generation %}` tag, which marks replies for training, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}", "messages")


class Template:
    """A compiled chat template, with the settings and globals that transformers provides and templates rely on."""

    def __init__(self, folder: Path) -> None:
        config, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.is_file() else config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        if not source:
            remedy = "send a plain prompt to /generate or /v1/completions, or serve a chat model"
            raise InputError(f"the model has no chat template, so it cannot read messages; {remedy}", "messages")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names: dict[str, Any] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in (read_json(folder / "special_tokens_map.json") | config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        names |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        self.source, self._own_names = source, {*names, "messages", "tools", "documents", "add_generation_prompt"}
        # The marks around the reasoning with which the model may begin a reply. None if it does not think.
        self.thought = next((Thought(*marks) for marks in THOUGHT_MARKS if marks[1] in source), None)
        try:
            self._template = sandbox.from_string(source, names | {"tools": None, "documents": None})
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template is broken ({error}); repair it", "messages") from error

    def used_kwargs(self, kwargs: Mapping[str, Any], system: str = "") -> dict[str, Any]:
        """Return the request's `chat_template_kwargs` that this template reads. `system` is the system message."""
        if taken := self._own_names.intersection(kwargs):
            problem = f"chat_template_kwargs has {min(taken)}, which kvkeep sets itself"
            raise InputError(f"{problem}; leave it out", "chat_template_kwargs")
        # Later turns are rendered without the system message, so a switch in its text has to be carried along.
        switch = {"enable_thinking": False} if "/no_think" in system and "/no_think" in self.source else {}
        names = {*re.findall(r"\w+", self.source), "enable_thinking" if self.thought else ""} if kwargs else ()
        return {name: kwargs[name] for name in sorted(kwargs) if name in names} | switch

    def render(self, messages: list[dict[str, Any]], kwargs: Mapping[str, Any] | None = None) -> str:
        """Render the messages, followed by the generation prompt for the assistant's reply."""
        try:
            return self._template.render({**(kwargs or {}), "messages": messages, "add_generation_prompt": True})
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model's chat template failed ({error}); repair it", "messages") from error
