"""How tools are described to a model, and how it writes its calls. Both are found by probing its chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from kvkeep.chat.formats.calls import CallFormat
from kvkeep.chat.formats.families import CALL_FORMATS, DEFAULT_FORMAT, KNOWN_BY_TOKEN
from kvkeep.chat.rendering.template import Template
from kvkeep.text.tokenizer import Tokenizer

RESULT_OPENING, RESULT_CLOSING = "<tool_response>\n", "\n</tool_response>"
INSTRUCTIONS = """You can call these tools, each of which is described by one line of JSON:
<tools>
{tools}
</tools>

Call a tool when it helps you to answer, by writing this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result then comes to you in <tool_response> tags."""
INSTRUCTIONS_END = "Its result then comes to you in"
PROBE_ARGUMENTS = {"some_key": "some_value"}


@dataclass(frozen=True)
class ToolStyle:
    """A description of how a chat template renders tool definitions, tool calls and their results."""

    format: CallFormat = DEFAULT_FORMAT
    has_tools: bool = False  # the template renders tools' definitions and results. Otherwise kvkeep does.
    has_calls: bool = False  # it renders calls too
    takes_tools_in_message: bool = False  # as JSON text in the system message's field `tools`, as Phi-4-mini's does
    puts_text_after_results: bool = False  # the text of a reply that has calls, as Gemma 4's does
    call_closer: str = ""  # the token that it writes after a reply's calls


def call_id(index: int) -> str:
    """Return the id that the model sees for a reply's `index`th call.

    The client's own ids are never rendered, so a client that changes them has not changed its history.
    """
    return f"call{index:05}"  # Mistral's templates want nine letters or digits


def template_call(index: int, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id(index), "type": "function", "function": {"name": name, "arguments": arguments}}


def instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    return INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))


def completed(tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the tools in a form that strict templates accept.

    Missing descriptions and parameters are filled in, and the default of an `enum` or `oneOf` becomes a string.
    """

    def with_text_default(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        is_plain = isinstance(schema.get("default", ""), str) or not schema.keys() & {"enum", "oneOf"}
        return schema if is_plain else schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    def complete(function: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
        if isinstance(listed := parameters["properties"], dict):
            parameters["properties"] = {key: with_text_default(each) for key, each in listed.items()}
        return function | {"description": function.get("description", ""), "parameters": parameters}

    return [{**tool, "function": complete(tool["function"])} for tool in tools]


def find_tool_style(template: Template, tokenizer: Tokenizer, closer: str, special: re.Pattern[str]) -> ToolStyle:
    """Find out how a template shows tools and writes calls.

    `closer` is the token that ends a plain reply, and `special` matches any special token.
    """
    question = {"role": "user", "content": "a"}
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "described_tool", "description": "d", "parameters": parameters}}

    def render_reply(content: str, *names: str) -> str:
        calls = [template_call(index, name, PROBE_ARGUMENTS) for index, name in enumerate(names)]
        reply = {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
        results = [{"role": "tool", "content": "some_result", "tool_call_id": each["id"]} for each in calls]
        return template.probe([question, reply, *(results or [question])], has_tools=True)

    one, two = render_reply("", "first_tool"), render_reply("", "first_tool", "second_tool")
    takes_variable = "described_tool" in template.probe([question], has_tools=True, tools=[tool])
    system = {"role": "system", "content": "b", "tools": "described_tool"}
    in_message = not takes_variable and "described_tool" in template.probe([system, question], has_tools=True)
    if not (takes_variable or in_message) or "some_result" not in one:
        return ToolStyle()
    if "first_tool" not in one:
        known = (each for name, each in KNOWN_BY_TOKEN.items() if tokenizer.inner.token_to_id(name) is not None)
        return ToolStyle(next(known, DEFAULT_FORMAT), has_tools=True, takes_tools_in_message=in_message)
    style = ToolStyle(has_tools=True, has_calls=True, takes_tools_in_message=in_message, call_closer=closer)
    is_text_late = "some_reply" in render_reply("some_reply", "first_tool").partition("some_result")[2]
    style = replace(style, puts_text_after_results=is_text_late)
    if found := _json_format(render_reply("some_reply").partition("some_reply")[0].rstrip(), one, two, closer):
        # A known format with this frame has more spellings of it.
        alike = (each for each in CALL_FORMATS if _probe_call(each) == _probe_call(found))
        return replace(
            style, format=next((each for each in alike if bool(each.betweens) == bool(found.betweens)), found)
        )
    for format in (each for each in CALL_FORMATS if not each.is_loose):
        rest = _after_probe_call(format, one.replace("'", '"'))  # templates of one family differ in their quotes
        if following := special.match(rest.lstrip()):
            return replace(style, format=format, call_closer=following[0])
    return ToolStyle()


def _after_probe_call(format: CallFormat, text: str) -> str:
    """Return the text after the probe's call in any spelling of this format, or "" if it has no such call."""
    pairs = product(format.openings, format.middles)
    calls = (_probe_call(replace(format, openings=(opening,), middles=(middle,))) for opening, middle in pairs)
    return next((text.partition(call)[2] for call in calls if call in text), "")


def _probe_call(format: CallFormat) -> str:
    return format.write([("first_tool", PROBE_ARGUMENTS)])


def _json_format(header: str, one: str, two: str, closer: str) -> CallFormat | None:
    """Infer a JSON call format from two rendered chats, with `one` call and with `two`. Returns None if none fits.

    The calls begin after `header`, where a plain reply's text would, and end at the token that closes the message.
    """
    written = re.escape(json.dumps(PROBE_ARGUMENTS))
    call = re.match(f"{re.escape(header)}\\s*(.+?)first_tool(.+?){written}(.*?){re.escape(closer)}", one, re.DOTALL)
    between = re.search(f"{written}(.+?)second_tool", two, re.DOTALL)
    return CallFormat((call[1],), (call[2],), between.groups() if between else (), (call[3],)) if call else None
