"""What all conversations with one model share."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from kvkeep.cache.sizing import allowance_within
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import Message, Role
from kvkeep.conversation.recall.meaning import Embedder
from kvkeep.conversation.recall.recaller import Recaller
from kvkeep.conversation.rendering.assembling import assemble, find_runs
from kvkeep.conversation.rendering.renderer import Rendered, Renderer
from kvkeep.conversation.rendering.template import Template
from kvkeep.conversation.rendering.tool_style import DEFAULT_FORMAT
from kvkeep.conversation.replies.guiding import Guides
from kvkeep.conversation.replies.rules import ReplyForm, ReplyRules
from kvkeep.conversation.requests import Generate, Prompt
from kvkeep.conversation.state import ConversationState
from kvkeep.defaults import DEFAULT_POLICY
from kvkeep.errors import InputError, check_limit
from kvkeep.models.load import Model
from kvkeep.models.memory import default_cache_memory
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import LARGEST, PLAIN_TEXT, Opening, Policy
from kvkeep.policies.registry import Registry, Spec
from kvkeep.text.thought import Thought
from kvkeep.text.vocabulary import Vocabulary

PIECE_CHARACTERS = 1 << 16
FEWER_MESSAGES = "leave out the oldest, or send them over several turns"


@dataclass(frozen=True)
class PromptLimits:
    """The largest prompt that a turn may have. A server sets these; the library has none."""

    tokens: int = LARGEST
    characters: int = LARGEST
    messages: int = LARGEST


class Toolkit:
    """The model, the known policies, and the means to tokenise, render and recall. It is thread-safe."""

    def __init__(
        self,
        model: Model,
        policies: Registry,
        default_policy: Spec = DEFAULT_POLICY,
        limits: PromptLimits | None = None,
        skim: int | None = None,
        embedder: Embedder | None = None,
        cache_memory: int | None = None,
    ) -> None:
        """`skim` is for requests that give none. See `skimming.py`. `cache_memory` bounds the allowance of `auto`."""
        self.skim = skim
        self.model, self.policies, self._limits = model, policies, limits or PromptLimits()
        self.default_policy = policies.parse(default_policy)
        self.allowance = allowance_within(model.backend, cache_memory or default_cache_memory(model))
        self.resolved_default = self.choose_policy(()).resolve(model.shape.context, has_shares=bool(model.shares))
        self.vocabulary = Vocabulary(model.tokenizer)
        self.recaller, self.guides = Recaller(self.vocabulary, embedder), Guides(model)

    @cached_property
    def reads(self) -> str:
        """Equal for two models if each can replay the other's logs: they have the same tokens and context length."""
        return f"{self.model.tokenizer.digest()}/{self.model.shape.context}"

    @cached_property
    def template(self) -> Template:
        """Made on first use, so that a model with no template, or a broken one, still serves plain prompts."""
        return Template(self.model.folder)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model, self.template)

    def reply_form(self, rules: ReplyRules, thought: Thought | None) -> ReplyForm:
        calls = self.renderer.tool_style.format if rules.calling else DEFAULT_FORMAT
        marks = "".join(filter(None, [*(calls if rules.calling else ()), *(thought[:2] if thought else ())]))
        special = {id: name for id, name in self.model.tokenizer.special.items() if name in marks} if marks else {}
        return ReplyForm(rules, thought, calls, special)

    def choose_policy(self, specs: Sequence[Spec], opening: Opening = PLAIN_TEXT, allowance: int = 0) -> Policy:
        """Resolve the policy that all the specs name, or the default if there are none."""
        named, context = list(map(self.policies.parse, specs)) or [self.default_policy], self.model.shape.context
        policy, *others = (each.resolve(context, opening, allowance=allowance or self.allowance) for each in named)
        for other in others:
            if other != policy:
                raise InputError(f"the request names two policies, {policy} and {other}; send one", "policy")
        return policy

    def next_policy(
        self, specs: Sequence[Spec], state: ConversationState, opening: Opening, is_history: bool = False
    ) -> Policy:
        """Resolve the policy of a session's next turn.

        A session keeps its policy if the request names none. A history's client knows no session, so its chat keeps
        only a policy that was the default. A session that asks for `auto` again keeps its allowance.
        """
        own = state.cache.policy if state.cache else None
        asks_the_same = self.spec_text(specs) == state.spec
        if own and not specs and (asks_the_same or not is_history):
            return own
        return self.choose_policy(specs, opening, own.budget if asks_the_same and isinstance(own, Auto) else 0)

    def spec_text(self, specs: Sequence[Spec]) -> str:
        """The parameters that a request gives, in one form however it wrote them. Empty if it names no policy."""
        given = [self.policies.parse(spec).model_dump(mode="json", exclude_unset=True) for spec in specs[:1]]
        return json.dumps(given[0], sort_keys=True) if given else ""

    def tokenize(self, prompt: Prompt, opening: bool) -> list[int]:
        """`opening` adds what the model expects at the start of a stream, such as a BOS token."""
        remedy = "send it over several turns of a session"
        if isinstance(prompt, str):
            self.check_size("prompt", [prompt], remedy)
            prompt = self.model.tokenizer.encode(prompt, opening=opening) if prompt else []
        check_limit("prompt", len(prompt), self._limits.tokens, "tokens", remedy)
        return list(prompt)

    def render(
        self,
        messages: Sequence[Message],
        after: int | None,
        after_role: Role = "assistant",
        is_started: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Rendered:
        """See `Renderer.render`."""
        self._check_messages(messages)
        rendered = self.renderer.render(messages, after, after_role, is_started, template_kwargs)
        check_limit("messages", len(rendered.tokens), self._limits.tokens, "new tokens", FEWER_MESSAGES)
        return rendered

    def template_kwargs(self, request: Generate, messages: Sequence[Message]) -> dict[str, Any]:
        """The variables for rendering some of a chat that begins with these messages."""
        system = messages[0].content if messages and messages[0].role == "system" else ""
        return self.template.used_kwargs(request.template_kwargs, system)

    def render_beside(
        self,
        history: History,
        start: int,
        known: ConversationState,
        after: int | None,
        is_started: bool,
        template_kwargs: Mapping[str, Any],
    ) -> Rendered:
        """Render a history's messages from `start` on. The limits count only those that are not in `known`."""
        messages = history.messages[start:]
        runs = list(find_runs(messages, history.fingerprints[start:], known.transcript, after is not None))
        if not runs:
            return self.render(messages, after, "assistant", is_started, template_kwargs)
        starts, stops = [0, *(run.own + run.length for run in runs)], [*(run.own for run in runs), len(messages)]
        self._check_messages([each for a, b in zip(starts, stops, strict=True) for each in messages[a:b]])
        render = partial(self.renderer.render, template_kwargs=template_kwargs)
        return assemble(render, messages, runs, known.transcript, known.log.tokens, after, is_started)

    def _check_messages(self, messages: Sequence[Message]) -> None:
        check_limit("messages", len(messages), self._limits.messages, "new messages", FEWER_MESSAGES)
        texts = [message.content + message.name for message in messages]
        texts += [call.name + call.arguments for message in messages for call in message.calls]
        self.check_size("messages", texts, FEWER_MESSAGES)

    def check_size(self, param: str, texts: Sequence[str], remedy: str) -> None:
        """Refuse text that has far too many tokens, without tokenising it whole: that could take a gigabyte."""
        characters, tokens = sum(map(len, texts)), 0
        check_limit(param, characters, self._limits.characters, "characters", remedy)
        if 4 * characters <= self._limits.tokens:
            return
        for text in texts:
            for at in range(0, len(text), PIECE_CHARACTERS):
                # A lone surrogate is reported later, with its place in the whole text.
                piece = text[at : at + PIECE_CHARACTERS].encode(errors="ignore").decode()
                tokens += len(self.model.tokenizer.inner.encode_batch_fast([piece])[0]) - 8  # a cut may add a few
                check_limit(param, tokens, self._limits.tokens, "tokens or more", remedy)
