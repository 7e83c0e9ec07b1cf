"""How a model is told of tools and how it writes its calls. Both are found by trying its chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvkeep.chat.rendering.template import Template
from kvkeep.errors import InputError

# The model always sees this one id, so a client that changes ids has not changed its history. Mistral's templates
# want nine letters or digits.
CALL_ID = "call00000"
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


class CallFormat(NamedTuple):
    """A reply's calls are: opening, NAME, middle, ARGUMENTS, then any number of (between, NAME, middle, ARGUMENTS),
    and closing.
    """

    opening: str
    middle: str
    between: str | None  # None: a reply can have only one call
    closing: str

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        between = f"{self.closing}\n{self.opening}" if self.between is None else self.between
        return self.opening + between.join(name + self.middle + arguments for name, arguments in calls) + self.closing


DEFAULT_FORMAT = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class ToolStyle:
    format: CallFormat = DEFAULT_FORMAT
    has_tools: bool = False  # the template renders tools' definitions and results. Otherwise kvkeep does.
    has_calls: bool = False  # it renders calls too


def template_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


def instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    return INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))


def find_tool_style(template: Template, closer: re.Pattern[str]) -> ToolStyle:
    """Find out how a template shows tools and writes calls. `closer` matches the token that ends a message."""
    question, arguments = {"role": "user", "content": "a"}, {"some_key": "some_value"}
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "described_tool", "description": "d", "parameters": parameters}}

    def render(*messages: dict[str, Any], **kwargs: Any) -> str:
        try:
            return template.render([question, *messages], kwargs)
        except InputError:
            return ""

    def render_reply(content: str, *names: str) -> str:
        calls = {"tool_calls": [template_call(name, arguments) for name in names]} if names else {}
        result = {"role": "tool", "content": "some_result", "tool_call_id": CALL_ID}
        return render({"role": "assistant", "content": content, **calls}, result if names else question)

    one, two = render_reply("", "first_tool"), render_reply("", "first_tool", "second_tool")
    if "described_tool" not in render(tools=[tool]) or "some_result" not in one:
        return ToolStyle()
    # The calls begin where a plain reply's text would, and end at the token that closes the message.
    header = render_reply("some_reply").partition("some_reply")[0].rstrip()
    written = re.escape(json.dumps(arguments))
    call = re.match(f"{re.escape(header)}\\s*(.+?)first_tool(.+?){written}(.*?)(?:{closer.pattern})", one, re.DOTALL)
    if not call:  # it renders no calls, or their arguments are not JSON
        return ToolStyle(has_tools="first_tool" not in one)
    between = re.search(f"{written}(.+?)second_tool", two, re.DOTALL)
    return ToolStyle(CallFormat(call[1], call[2], between and between[1], call[3]), has_tools=True, has_calls=True)
