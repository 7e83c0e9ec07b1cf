"""Converts OpenAI's kinds of tools to the plain functions that a model can call, and maps their calls back.

A tool in a namespace is the function NAMESPACE.NAME. A custom tool is a function whose one argument, `input`, is its
text. A tool that OpenAI would run itself, such as web_search, is left out.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Field, Tag

from kvkeep.chat.replies import fields
from kvkeep.chat.replies.fields import Function, Tolerant
from kvkeep.errors import InputError
from kvkeep_server.api.unused_fields import MOST_WARNINGS, left_out
from kvkeep_server.errors import ApiError

Name = Annotated[str, Field(pattern=fields.TOOL_NAME)]
CALLABLE = ("function", "custom")


class Grammar(Tolerant):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomFormat(Grammar):
    type: Literal["text", "grammar"]
    grammar: Grammar | None = Field(None, description="A chat completion's place for the syntax and the definition.")


class Custom(Tolerant):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class OtherTool(BaseModel):
    """A tool that kvkeep cannot run."""

    type: str


def _kind(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind.title() if kind in CALLABLE else "Other"


def _kind_or_namespace(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "Namespace" if kind == "namespace" else _kind(tool)


class ChatCustomTool(Tolerant):
    type: Literal["custom"]
    custom: Custom


class FunctionTool(Function):
    type: Literal["function"]


class CustomTool(Custom):
    type: Literal["custom"]


_Other = Annotated[OtherTool, Tag("Other")]
_Member = Annotated[FunctionTool, Tag("Function")] | Annotated[CustomTool, Tag("Custom")] | _Other


class Namespace(Tolerant):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: list[Annotated[_Member, Discriminator(_kind)]] = Field(fail_fast=True, max_length=fields.MOST_LISTED_TOOLS)


ChatTool = Annotated[
    Annotated[fields.FunctionTool, Tag("Function")] | Annotated[ChatCustomTool, Tag("Custom")] | _Other,
    Discriminator(_kind),
]
ResponseTool = Annotated[_Member | Annotated[Namespace, Tag("Namespace")], Discriminator(_kind_or_namespace)]


class Named(BaseModel):
    name: Name


class Reference(BaseModel):
    """A tool that `tool_choice` names. A chat completion has the name within `function` or `custom`."""

    type: str = Field(max_length=128)
    name: Name | None = None
    namespace: Name | None = None
    function: Named | None = None
    custom: Named | None = None


class Allowed(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Reference] = Field([], fail_fast=True, max_length=fields.MOST_LISTED_TOOLS)


class Chosen(Reference, Allowed):
    """An object in `tool_choice`: one tool, or a list of tools if its type is allowed_tools.

    A chat completion nests that list in the field `allowed_tools`.
    """

    allowed_tools: Allowed | None = None


ToolChoice = Literal["none", "auto", "required"] | Chosen


class Origin(NamedTuple):
    """The client's own name for a tool, with its namespace and whether it is a custom tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolset:
    """One request's tools as plain `functions` for the model, with the client's own name for each."""

    def __init__(self, tools: Iterable[BaseModel], added: Iterable[BaseModel] = ()) -> None:
        """Convert the request's `tools`, and those that its history has `added`.

        An added tool replaces an earlier one of the same name.
        """
        self._origins: dict[str, Origin] = {}
        self._warnings: dict[str, None] = {}
        own, later = list(self._functions(tools)), {each.name: each for each in self._functions(added)}
        self.functions = [later.pop(each.name, each) for each in own] + list(later.values())

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)[:MOST_WARNINGS]

    @property
    def is_plain(self) -> bool:
        """Whether every tool is a plain function, with no namespace and no custom input."""
        return all(origin == Origin(name) for name, origin in self._origins.items())

    def origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin(name))

    def choice(self, given: ToolChoice) -> fields.ToolChoice:
        if isinstance(given, str):
            return given
        if given.type == "allowed_tools":
            allowed = given.allowed_tools or given
            named = [choice for each in allowed.tools for choice in self._named(each)]
            return fields.AllowedChoice(
                type="allowed_tools", allowed_tools=fields.AllowedTools(mode=allowed.mode, tools=named)
            )
        if given.type not in CALLABLE:
            problem = f"tool_choice asks for a tool of the type {given.type!r}, which kvkeep cannot run"
            raise ApiError(400, "unsupported_parameter", f"{problem}; choose a function", "tool_choice")
        return self._named(given)[0]

    def _named(self, reference: Reference) -> Sequence[fields.NamedChoice]:
        """Return the functions that a reference names: one, a namespace's, or none if kvkeep cannot run it."""
        inner = reference.function or reference.custom
        name = function_name(inner.name if inner else reference.name or "", reference.namespace)
        if reference.type == "namespace":
            names = [own for own, origin in self._origins.items() if origin.namespace == name]
        elif reference.type in CALLABLE:
            in_namespaces = [own for own, origin in self._origins.items() if origin.name == name]
            names = in_namespaces if len(in_namespaces) == 1 else [name]
        else:
            names = []
        return [fields.NamedChoice(type="function", function=fields.Named(name=each)) for each in names]

    def _functions(self, tools: Iterable[BaseModel], namespace: Namespace | None = None) -> Iterator[Function]:
        about = namespace.description if namespace else None  # the model reads it once, before the first tool's own
        for given in tools:
            tool = given.function if isinstance(given, fields.FunctionTool) else given
            tool = tool.custom if isinstance(tool, ChatCustomTool) else tool
            if isinstance(tool, Namespace):
                yield from self._functions(tool.tools, tool)
            elif isinstance(tool, OtherTool):
                self._warnings[left_out(f"a tool of the type {tool.type!r:.80}", "kvkeep cannot run it")] = None
            elif isinstance(tool, Function | Custom):
                origin = Origin(tool.name, namespace.name if namespace else None, isinstance(tool, Custom))
                self._origins[name := function_name(origin.name, origin.namespace)] = origin
                if not re.match(fields.TOOL_NAME, name):
                    raise InputError(f"the tool {name} has too long a name with its namespace; shorten it", "tools")
                function = self._as_function(tool) if isinstance(tool, Custom) else tool
                description = "\n\n".join(filter(None, [about, function.description])) or function.description
                yield function.model_copy(update={"name": name, "description": description})
                about = None

    def _as_function(self, tool: Custom) -> Function:
        text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as plain text."}
        grammar = tool.format.grammar or tool.format if tool.format and tool.format.type == "grammar" else None
        if grammar and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] += f" It must fit this grammar:\n{grammar.definition}"
            self._warnings[f"the grammar of the tool {tool.name!r} is shown to the model, and is not enforced"] = None
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(name=tool.name, description=tool.description, parameters=parameters)


class InputReader:
    """Extracts a custom tool's input text from its JSON arguments, as they are generated."""

    START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    # Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
    CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?:[dD][89abAB]..\\u....|(?![dD][89abAB])....))*')

    def __init__(self) -> None:
        self._pending, self._has_started = "", False

    def take(self, arguments: str) -> str:
        self._pending += arguments
        if not self._has_started and (start := self.START.match(self._pending)):
            self._pending, self._has_started = self._pending[start.end() :], True
        if not self._has_started or not (found := self.CHARACTERS.match(self._pending)):
            return ""
        self._pending = self._pending[found.end() :]
        try:
            return str(json.loads(f'"{found[0]}"', strict=False))
        except ValueError:  # only a client's own arguments can have an escape that JSON lacks
            return found[0]
