"""The body of POST /v1/responses, and its translation to a chat's history."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError

from kvkeep.chat.history import History
from kvkeep.chat.json_messages import in_order_of_calls, read_messages
from kvkeep.chat.messages import Message
from kvkeep.chat.replies import fields
from kvkeep.chat.replies.fields import MOST_LISTED_TOOLS
from kvkeep.errors import InputError
from kvkeep.session.fields import describe_fault
from kvkeep.session.requests import Generate
from kvkeep_server.api.caller import Caller
from kvkeep_server.api.openai.chat_fields import ChatFields, unseen_warnings
from kvkeep_server.api.openai.responses.items import ItemReader
from kvkeep_server.api.openai.tools import OtherTool, ResponseTool, Toolset
from kvkeep_server.api.unused_fields import MOST_WARNINGS, left_out
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Receipt, StoredResponse

TOOLS = TypeAdapter(list[ResponseTool])
REPEATED = {"max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
LOGPROBS = "message.output_text.logprobs"
# These values of `include` ask for more about things that no response here has. The session keeps the reasoning.
NEVER_MADE = ("reasoning.encrypted_content", "message.input_image.image_url")


class TextFormat(fields.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None


class Text(fields.Tolerant):
    format: TextFormat | None = None


class ResponseBody(ChatFields):
    input: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        [], description="Text, or messages, calls of tools and their outputs."
    )
    instructions: str | None = Field(None, description="The system message. Send it with each request.")
    previous_response_id: str | None = Field(None, description="Go on from this response.")
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[ResponseTool] = Field([], fail_fast=True, max_length=MOST_LISTED_TOOLS)
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = Field("auto", description="disabled refuses to evict any of the input.")
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=16)
    store: bool = Field(True, description="false keeps it off the disk. Its id then cannot be used.")

    @property
    def items(self) -> list[dict[str, Any]]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def check_unused(self) -> list[str]:
        if LOGPROBS in self.include:
            problem = f"this route cannot honour {LOGPROBS}; a chat completion has logprobs"
            raise ApiError(400, "unsupported_parameter", problem, "include")
        unknown = [each for each in dict.fromkeys(self.include) if each not in NEVER_MADE and "_call" not in each]
        return super().check_unused() + [left_out(f"{each!r:.80} in include") for each in unknown[:MOST_WARNINGS]]

    def read(self, caller: Caller, items: list[dict[str, Any]], previous: StoredResponse | None) -> "Asked":
        """Convert this body to a request to generate.

        `items` are the input items, with references to stored items already resolved.
        """
        warnings, reader, unseen = self.check_unused(), ItemReader(items), set[str]()
        history, added = History.of(self._history(reader.messages, previous, unseen)), _tools_in_input(reader.tools)
        tools, given = Toolset(self.tools, added), self.text.format
        request = self.chat_request(
            caller,
            history,
            tools,
            fields.ResponseFormat(type=given.type, json_schema=given) if given else None,
            [*warnings, *reader.warnings, *unseen_warnings(unseen)],
            may_evict=self.truncation != "disabled",
            continue_final_message=False,
            max_tokens=self.max_output_tokens,
        )
        return Asked(request, history.messages, tools, self._repeated(tools, added))

    def _history(self, given: list[dict[str, Any]], previous: StoredResponse | None, unseen: set[str]) -> list[Message]:
        """Return the whole history: the instructions, the previous response's messages, and then the `given` ones.

        The previous response's instructions and tools are not carried over.
        """
        messages = without_instructions(previous.messages, previous.receipt) if previous else []
        if given:
            new = read_messages(given, "input", unseen)
            messages += in_order_of_calls(messages[-1], new, given) if messages else new
        if not messages:
            raise InputError("input is empty; send some text", "input")
        if not self.instructions:
            return messages
        # Many templates show only one system message.
        own = [messages.pop(0).content] if messages[0].role == "system" else []
        return [Message("system", "\n\n".join([self.instructions, *own])), *messages]

    def _repeated(self, tools: Toolset, added: Sequence[ResponseTool]) -> dict[str, Any]:
        """Return the request's fields that its response object echoes, for storing in the receipt.

        The instructions and plain function tools are left out, since the chat already stores them.
        """
        given = self.model_dump(include={"tool_choice": True, "text": {"format"}}, by_alias=True, exclude_unset=True)
        format = given.get("text", {}).get("format") or {"type": "text"}
        own = {
            "tool_choice": given.get("tool_choice", "auto"),
            "text": {"format": {key: format[key] for key in ("type", "name", "schema") if key in format}},
            "reasoning": {"effort": self.reasoning.effort or self.reasoning_effort},
            "instructions_length": len(self.instructions or ""),
            "strict": [function.strict for function in tools.functions],
        }
        if not tools.is_plain:
            usable: list[ResponseTool] = [tool for tool in (*self.tools, *added) if not isinstance(tool, OtherTool)]
            own["tools"] = TOOLS.dump_python(usable, exclude_unset=True)
            fields.as_json(own["tools"], "tools", 2 * fields.TOOLS_CHARACTERS)
        return self.model_dump(include=REPEATED) | own


class Asked(NamedTuple):
    """A parsed body of POST /v1/responses: the request to generate, and what is needed to format its response."""

    request: Generate
    messages: list[Message]
    tools: Toolset
    repeated: dict[str, Any]  # the fields that its response repeats


def _tools_in_input(given: list[Any]) -> list[ResponseTool]:
    try:
        return TOOLS.validate_python(given)
    except ValidationError as error:
        problem, _ = describe_fault([each | {"loc": ("tools", *each["loc"])} for each in error.errors()])
        raise InputError(f"an item of input has a faulty tool: {problem}", "input") from None


def without_instructions(messages: Sequence[Message], receipt: Receipt) -> list[Message]:
    if messages[0].role != "system":
        return list(messages)
    length = json.loads(receipt.request)["instructions_length"]
    own = messages[0].content[length and length + 2 :]
    return [messages[0]._replace(content=own), *messages[1:]] if own else list(messages[1:])
