"""The fields with which llama.cpp, vLLM and SGLang constrain a reply: a grammar, a regex, choices or a schema."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import is_lark_syntax
from pydantic import BaseModel, ConfigDict, Field

from kvkeep.chat.replies.rules import AnswerFormat
from kvkeep.chat.schemas.gbnf import gbnf_as_lark
from kvkeep.chat.schemas.lark import quoted
from kvkeep.errors import InputError

Choices = Annotated[list[str], Field(fail_fast=True)]
SchemaOrText = dict[str, Any] | str


class StructuredOutputs(BaseModel):
    """vLLM's object for a constraint. It has one of these fields."""

    model_config = ConfigDict(strict=True, extra="forbid")

    json_schema: SchemaOrText | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class ConstraintFields(BaseModel):
    """The request fields that constrain a reply. A request may have one of them, or a `response_format`."""

    grammar: str | None = Field(None, description="Makes the reply fit a grammar, in GBNF or Lark.")
    json_schema: SchemaOrText | None = Field(None, description="Makes the reply JSON that fits this schema.")
    guided_regex: str | None = Field(None, description="Makes the whole reply match a regular expression.")
    guided_choice: Choices | None = Field(None, description="Makes the reply one of these texts.")
    guided_json: SchemaOrText | None = Field(None, description="vLLM's name for json_schema.")
    guided_grammar: str | None = Field(None, description="vLLM's name for grammar.")
    structured_outputs: StructuredOutputs | None = None

    def constraints(self) -> list["Constraint"]:
        """Return the constraints that the request sets.

        An empty text or list is ignored, as llama.cpp's clients expect.
        """
        given = [Constraint(name, kind, getattr(self, name)) for name, kind in KINDS.items()]
        if outputs := self.structured_outputs:
            values = outputs.model_dump(by_alias=True, exclude={"json_object"})
            given += [Constraint("structured_outputs", kind, value) for kind, value in values.items()]
            given += [Constraint("structured_outputs", "json", {"type": "object"})] * bool(outputs.json_object)
        return [each for each in given if each.value not in (None, "", [])]


KINDS = {
    "grammar": "grammar",
    "json_schema": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_json": "json",
    "guided_grammar": "grammar",
}


@dataclass(frozen=True)
class Constraint:
    """The value of one field that constrains the answer."""

    param: str  # the field's name
    kind: str  # json, regex, choice or grammar
    value: Any

    def answer_format(self) -> AnswerFormat:
        try:
            if self.kind == "json":
                return AnswerFormat(self.param, schema=self._schema())
            return AnswerFormat(self.param, grammar=self._grammar())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.param} cannot be read ({error}); correct it", self.param) from None

    def _schema(self) -> dict[str, Any]:
        schema = json.loads(self.value) if isinstance(self.value, str) else self.value
        if not isinstance(schema, dict):
            raise ValueError("a schema is a JSON object")
        json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()  # a text may have hidden what JSON forbids
        return schema

    def _grammar(self) -> str:
        if self.kind == "choice":
            return "start: " + "\n  | ".join(map(quoted, self.value))
        if self.kind == "regex":
            return f"start: /{regex_to_lark(self.value, 'd')}/"
        return self.value if is_lark_syntax(self.value) else gbnf_as_lark(self.value)
