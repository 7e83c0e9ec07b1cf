"""A user's overrides of a model's name, chat template and sampling defaults."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvkeep.chat.rendering.template import Template
from kvkeep.engine.plan import Generation
from kvkeep.errors import InputError, check_token_ids
from kvkeep.models.load import Model
from kvkeep.session.fields import REPETITION_FIELDS, SamplingFields, describe_fault
from kvkeep.text.files import read_text

QUESTION, ANSWER = "some_question", "some_answer"
SAMPLE_CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


class Overrides:
    """The overrides of a model's name, chat template and sampling defaults.

    The constructor checks all that it can, so that a mistake is reported before the model is loaded.
    """

    def __init__(
        self,
        alias: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self._alias, self._sampling = alias, _read_sampling(sampling or {})
        self._template_path = Path(chat_template).expanduser() if chat_template else None
        self.chat_template = _read_template(self._template_path) if self._template_path else None  # its source

    @property
    def generation(self) -> Generation:
        """The `Generation` that the sampling defaults alone give, which a server checks against its limits."""
        return SamplingFields().generation(self._sampling.model_dump(exclude_unset=True), 0, logprobs=False)

    def apply(self, model: Model) -> Model:
        """Return the model with its name, end tokens and sampling defaults overridden.

        The template is not applied here: pass `chat_template` to the model's `Toolkit`.
        """
        given = self._sampling.model_dump(exclude_unset=True)
        for name in ("stop_token_ids", "allowed_token_ids"):
            check_token_ids(f"sampling.{name}", given.get(name, ()), model.shape.vocabulary)
        replaced = () if given.keys().isdisjoint(REPETITION_FIELDS) else REPETITION_FIELDS
        defaults = {name: value for name, value in model.generation_config.items() if name not in replaced} | given
        ends = model.end_tokens | self._template_ends(model)
        return replace(model, name=self._alias or model.name, end_tokens=ends, generation_config=defaults)

    def _template_ends(self, model: Model) -> set[int]:
        """Check that the overriding template renders, and return the extra end tokens that it needs.

        If it uses none of the model's end tokens, the special token with which it closes a reply becomes one.
        """
        if not self.chat_template:
            return set()
        try:
            text = Template(model.folder, self.chat_template).render([*SAMPLE_CHAT, SAMPLE_CHAT[0]])
        except InputError as error:
            raise InputError(f"{self._template_path}: {error}", "chat_template") from None
        if QUESTION not in text:
            problem = f"{self._template_path} does not show a message's content"
            raise InputError(f"{problem}; give a Jinja template that loops over `messages`", "chat_template")
        special, closing = model.tokenizer.special, text.partition(ANSWER)[2].lstrip()
        if any(name in text or name in self.chat_template for id, name in special.items() if id in model.end_tokens):
            return set()
        return {id for id, name in special.items() if closing.startswith(name)}


def _read_sampling(given: Mapping[str, Any]) -> SamplingFields:
    if not isinstance(given, Mapping):
        raise InputError('sampling must map fields to values, as in {"temperature": 0.7}', "sampling")
    # Each route has its own name for max_tokens, and all of them know n_predict.
    renamed = {"n_predict" if name == "max_tokens" else name: value for name, value in given.items()}
    try:
        fields = SamplingFields.model_validate(renamed, strict=False)
        fields.sampling({})  # which checks that the fields agree
    except ValidationError as error:
        raise InputError(f"sampling: {describe_fault(error.errors())[0]}", "sampling") from None
    return fields


def _read_template(path: Path) -> str:
    """Read a Jinja file, or the `chat_template` of a JSON file such as a tokenizer_config.json."""
    try:
        source: Any = read_text(path)
    except InputError as error:
        raise InputError(f"chat_template: {error}", "chat_template") from None
    try:
        source = parsed.get("chat_template") if isinstance(parsed := json.loads(source), dict) else parsed
    except ValueError as error:
        if path.suffix.lower() == ".json":
            raise InputError(f"{path} is not valid JSON ({error}); repair it", "chat_template") from None
    if not isinstance(source, str) or not source:
        raise InputError(f"{path} is JSON that has no chat_template as one string; give a Jinja file", "chat_template")
    return source
