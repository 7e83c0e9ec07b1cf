"""OpenAI's request fields for structured output and tools, and their conversion to `ReplyRules`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvkeep.chat.replies.constraints import Constraint
from kvkeep.chat.replies.rules import AnswerFormat, ReplyRules, Tool
from kvkeep.errors import InputError

SHOWN = {"name", "description", "parameters"}  # of a tool, to the model
MOST_TOOLS = 128
MOST_LISTED_TOOLS = 8 * MOST_TOOLS  # with those that are left out. A longer list is refused before it is read.
TOOL_NAME = r"^[A-Za-z0-9_.:/-]{1,128}$"
SCHEMA_CHARACTERS, TOOLS_CHARACTERS, KWARGS_CHARACTERS = 65_536, 262_144, 65_536  # as JSON


class Tolerant(BaseModel):
    """An object within a request. Its unknown fields are kept, so that a route can say that they were left out."""

    model_config = ConfigDict(strict=True, extra="allow")


class JsonSchema(Tolerant):
    json_schema: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Tolerant):
    bare_schema: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's place for the schema.")
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(Tolerant):
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(Tolerant):
    type: Literal["function"]
    function: Function


class Named(Tolerant):
    name: str


class NamedChoice(Tolerant):
    type: Literal["function"]
    function: Named


class AllowedTools(Tolerant):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(fail_fast=True, max_length=MOST_LISTED_TOOLS)


class AllowedChoice(Tolerant):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice
FormatField = Annotated[ResponseFormat | None, Field(description="Makes the reply JSON, which fits a schema if given.")]
KwargsField = Annotated[
    dict[str, Any] | None, Field(description="Variables for the chat template, such as enable_thinking.")
]


def as_json(value: Any, param: str, limit: int) -> str:
    """Write a value as JSON, or as "" if it is empty. Refuses what is too large, or cannot be tokenised."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False) if value else ""
        text.encode()
    except (ValueError, TypeError) as error:
        raise InputError(f"{param} is not valid JSON text ({error}); correct it", param) from None
    if len(text) > limit:
        raise InputError(f"{param} has {len(text)} characters as JSON, and the limit is {limit}; shorten it", param)
    return text


def _schema_of(format: ResponseFormat | None) -> dict[str, Any] | None:
    if format is None:
        return None
    nested = format.json_schema if format.json_schema and "json_schema" in format.json_schema.model_fields_set else None
    schemas = [each for each in (nested.json_schema if nested else None, format.bare_schema) if each is not None]
    if schemas and (format.type == "text" or schemas[0] != schemas[-1]):
        problem = "a schema and the type text" if format.type == "text" else "two schemas that differ"
        raise InputError(f"response_format has {problem}; send one of them", "response_format")
    if format.type == "json_schema" and not schemas:
        raise InputError("response_format lacks json_schema.schema; give the schema there", "response_format")
    return schemas[0] if schemas else {"type": "object"} if format.type == "json_object" else None


@dataclass(frozen=True)
class FormFields:
    """A request's fields that decide the form of its reply: the response format, tools and constraints."""

    format: ResponseFormat | None = None
    tools: Sequence[Function] | None = None  # None: those that the session has
    choice: ToolChoice = "auto"
    is_parallel: bool = True
    constraints: Sequence[Constraint] = ()


def _answer_format(fields: FormFields) -> AnswerFormat | None:
    given, schema = list(fields.constraints), _schema_of(fields.format)
    # A bare json_object beside a schema only says again that the reply is JSON.
    is_implied = schema == {"type": "object"} and any(each.kind == "json" for each in given)
    if schema is not None and not is_implied:
        given.append(Constraint("response_format", "json", schema))
    if not given:
        return None
    if other := next((each for each in given if (each.kind, each.value) != (given[0].kind, given[0].value)), None):
        raise InputError(f"{given[0].param} and {other.param} both constrain the reply; send one of them", other.param)
    as_json(given[0].value, given[0].param, SCHEMA_CHARACTERS)
    return given[0].answer_format()


def definitions(functions: Sequence[Function]) -> str:
    """Return the tools' definitions as the JSON that the model is shown, for `Setup.tools`."""
    if len(functions) > MOST_TOOLS:
        raise InputError(f"tools has {len(functions)} tools, and the limit is {MOST_TOOLS}; send fewer", "tools")
    shown = [{"type": "function", "function": each.model_dump(include=SHOWN, exclude_none=True)} for each in functions]
    return as_json(shown, "tools", TOOLS_CHARACTERS)


def reply_rules(fields: FormFields, tools_json: str) -> ReplyRules:
    """Convert a request's fields to `ReplyRules`, raising InputError if they conflict.

    `tools_json` has the definitions of the tools that the model sees.
    """
    functions, choice, is_parallel = fields.tools, fields.choice, fields.is_parallel
    if functions is None:
        functions = [Function.model_validate(each["function"]) for each in json.loads(tools_json or "[]")]
    tools = {each.name: Tool(each.name, each.parameters or {}, bool(each.strict)) for each in functions}
    if len(tools) < len(functions):
        raise InputError("two of the tools have the same name; rename one", "tools")
    for tool in tools.values():
        if tool.parameters.get("type", "object") != "object":
            raise InputError(f"tools: the parameters of {tool.name} must have the type object", "tools")
    calling: Literal["none", "auto", "required"]
    if isinstance(choice, NamedChoice):
        calling, names, is_parallel = "required", [choice.function.name], False
    elif isinstance(choice, AllowedChoice):
        calling, names = choice.allowed_tools.mode, [each.function.name for each in choice.allowed_tools.tools]
    else:
        calling, names = choice, [] if choice == "none" else list(tools)
    if unknown := [name for name in names if name not in tools]:
        raise InputError(f"tool_choice names {unknown[0]!r:.80}, which is not in tools; add it there", "tool_choice")
    if calling == "required" and not names:
        raise InputError("tool_choice requires a call, and no tool may be called; add one to tools", "tool_choice")
    allowed = tuple(tools[name] for name in dict.fromkeys(names))
    return ReplyRules(_answer_format(fields), allowed, calling if names else "none" if tools else None, is_parallel)
