"""A model's chat template. It is untrusted code, so it runs in jinja2's sandbox."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvkeep.chat.formats.families import THOUGHTS
from kvkeep.errors import InputError, LimitError
from kvkeep.models.tensors import read_json

# Where transformers saves each named template. A model may have one for chats with tools.
FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
Fields = list[dict[str, Any]]  # messages as a template takes them
MOST_LOOKUPS = 8_000_000  # of a field or an item, in one rendering. They take a few seconds.
_lookups = ContextVar[Iterator[int]]("lookups", default=itertools.repeat(0))  # noqa: B039


class _Generation(Extension):
    """Accepts the `{% generation %}` tag, which marks replies for training, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox that stops a rendering after MOST_LOOKUPS.

    Some templates go through all the messages for each tool call. A long history would keep them busy for an hour.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_lookup()
        return super().getitem(obj, argument)


def _count_lookup() -> None:
    if next(_lookups.get()) > MOST_LOOKUPS:
        problem = "the model's chat template takes too long over so many messages"
        raise LimitError(f"{problem}; leave out the oldest, or send them over several turns", "messages")


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}", "messages")


class Template:
    """A compiled chat template, with the settings and globals that transformers provides and templates rely on."""

    def __init__(self, folder: Path, given: str | None = None) -> None:
        """Compile the templates in the model's `folder`, or instead the source `given`, if there is one."""
        config = read_json(folder / "tokenizer_config.json")
        sources = {"default": given} if given else _sources(folder, config.get("chat_template"))
        if "default" not in sources:
            remedy = "send a plain prompt to /generate or /v1/completions, or serve a chat model or a --chat-template"
            raise InputError(f"the model has no chat template, so it cannot read messages; {remedy}", "messages")
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names: dict[str, Any] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in (read_json(folder / "special_tokens_map.json") | config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        names |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        self.source = "\n".join(sources.values())
        self._own_names = {*names, "messages", "tools", "documents", "add_generation_prompt"}
        self.thought_format = next((each for each in THOUGHTS if each.sign in self.source), None)
        # The marks around the reasoning with which the model may begin a reply. None if it does not think.
        self.thought = self.thought_format.marks if self.thought_format else None
        try:
            self._compiled = {
                name: sandbox.from_string(
                    source, names | {"tools": None if name == "default" else [], "documents": None}
                )
                for name, source in sources.items()
            }
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template is broken ({error}); repair it", "messages") from error
        if given and not self.probe([{"role": "user", "content": "a"}]):
            # It may be a model's template for tools, such as Hermes', which loops over them even if there are none.
            self._compiled["default"] = sandbox.from_string(given, names | {"tools": [], "documents": None})

    def used_kwargs(self, kwargs: Mapping[str, Any], system: str = "") -> dict[str, Any]:
        """Return the request's `chat_template_kwargs` that this template reads. `system` is the system message."""
        if taken := self._own_names.intersection(kwargs):
            problem = f"chat_template_kwargs has {min(taken)}, which kvkeep sets itself"
            raise InputError(f"{problem}; leave it out", "chat_template_kwargs")
        # Later turns are rendered without the system message, so a switch in its text has to be carried along.
        switch = {"enable_thinking": False} if "/no_think" in system and "/no_think" in self.source else {}
        names = {*re.findall(r"\w+", self.source), "enable_thinking" if self.thought else ""} if kwargs else ()
        return {name: kwargs[name] for name in sorted(kwargs) if name in names} | switch

    def nearest_effort(self, level: str) -> str:
        """Convert one of OpenAI's `reasoning_effort` levels to the nearest level that this model knows."""
        return self.thought_format.efforts.get(level, level) if self.thought_format else level

    def render(self, messages: Fields, kwargs: Mapping[str, Any] | None = None, has_tools: bool = False) -> str:
        """Render the messages, followed by the generation prompt. `has_tools` chooses the template for tools."""
        template = self._compiled.get("tool_use" if has_tools else "default", self._compiled["default"])
        _lookups.set(itertools.count())
        try:
            return template.render({**(kwargs or {}), "messages": messages, "add_generation_prompt": True})
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the model's chat template failed ({error}); repair it", "messages") from error

    def probe(self, messages: Fields, has_tools: bool = False, **kwargs: Any) -> str:
        """Render messages to see what the template does with them. Returns "" if it refuses them."""
        try:
            return self.render(messages, kwargs, has_tools)
        except InputError:
            return ""


def _sources(folder: Path, configured: Any) -> dict[str, str]:
    """Return the templates by name. As in transformers, files replace those in the tokenizer's config."""
    files = {name: (folder / file).read_text("utf-8") for name, file in FILES.items() if (folder / file).is_file()}
    if isinstance(configured, list):
        configured = {str(each.get("name")): each.get("template") for each in configured if isinstance(each, dict)}
    named = (
        files
        if "default" in files
        else (configured if isinstance(configured, dict) else {"default": configured}) | files
    )
    return {name: named[name] for name in FILES if isinstance(named.get(name), str) and named[name]}
