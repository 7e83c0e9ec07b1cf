"""What all sessions with one model share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvkeep.cache.sizing import allowance_within
from kvkeep.chat.formats.families import DEFAULT_FORMAT
from kvkeep.chat.messages import Message
from kvkeep.chat.rendering.renderer import Renderer
from kvkeep.chat.rendering.template import Template
from kvkeep.chat.replies.guide import Guides
from kvkeep.chat.replies.rules import ReplyForm, ReplyRules
from kvkeep.defaults import DEFAULT_POLICY
from kvkeep.errors import InputError, check_limit
from kvkeep.models.load import Model
from kvkeep.models.memory import default_cache_memory
from kvkeep.policies.base import LARGEST, PLAIN_TEXT, Opening, Policy
from kvkeep.policies.registry import Registry, Spec
from kvkeep.recall.meaning import Embedder
from kvkeep.recall.recaller import Recaller
from kvkeep.session.requests import Prompt
from kvkeep.text.thought import Thought
from kvkeep.text.vocabulary import Vocabulary

PIECE_CHARACTERS = 1 << 16
FEWER_MESSAGES = "leave out the oldest, or send them over several turns"


@dataclass(frozen=True)
class PromptLimits:
    """The largest prompt that a turn may have. A server sets these; the library has none."""

    tokens: int = LARGEST
    characters: int = LARGEST
    messages: int = LARGEST  # a tool call counts as one too
    call_id: int = LARGEST  # characters


class Toolkit:
    """What one model's sessions share: the model, its policies, its chat renderer and recall. It is thread-safe."""

    def __init__(
        self,
        model: Model,
        policies: Registry,
        default_policy: Spec = DEFAULT_POLICY,
        limits: PromptLimits | None = None,
        skim: int | None = None,
        embedder: Embedder | None = None,
        cache_memory: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        """Set up the toolkit for a model.

        `skim` is the default for requests that give none: see `skims.py`. `cache_memory` bounds the allowance of
        `auto`. `chat_template` is the source of a template to use in place of the model's.
        """
        self.skim, self._chat_template = skim, chat_template
        self.model, self.policies, self.limits = model, policies, limits or PromptLimits()
        self.default_policy = policies.parse(default_policy)
        self.allowance = allowance_within(model.backend, cache_memory or default_cache_memory(model))
        self.resolved_default = self.choose_policy((), has_shares=bool(model.shares))
        self.vocabulary = Vocabulary(model.tokenizer)
        self.recaller, self.guides = Recaller(self.vocabulary, embedder), Guides(model)

    @cached_property
    def reads(self) -> str:
        """A fingerprint of the tokenizer and context length. Models that share it can replay each other's logs."""
        return f"{self.model.tokenizer.digest()}/{self.model.shape.context}"

    @cached_property
    def template(self) -> Template:
        """The chat template. It is compiled on first use, so that a model without one still serves plain prompts."""
        return Template(self.model.folder, self._chat_template)

    @cached_property
    def thinks(self) -> bool:
        """Whether the model has a chat template with marks for reasoning."""
        try:
            return self.template.thought is not None
        except InputError:
            return False

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model, self.template)

    def reply_form(self, rules: ReplyRules, thought: Thought | None) -> ReplyForm:
        calls = self.renderer.tool_style.format if rules.calling else DEFAULT_FORMAT
        marks = calls.marks if rules.calling else ""
        if thought and (format := self.template.thought_format):
            marks += thought.opening + thought.closing + format.empty
        special = {id: name for id, name in self.model.tokenizer.special.items() if name in marks} if marks else {}
        return ReplyForm(rules, thought, calls, special)

    def choose_policy(
        self, specs: Sequence[Spec], opening: Opening = PLAIN_TEXT, has_shares: bool = True, allowance: int = 0
    ) -> Policy:
        """Resolve the policy that all the specs name, or the default if there are none."""
        named, context = list(map(self.policies.parse, specs)) or [self.default_policy], self.model.shape.context
        policy, *others = (each.resolve(context, opening, has_shares, allowance or self.allowance) for each in named)
        for other in others:
            if other != policy:
                raise InputError(f"the request names two policies, {policy} and {other}; send one", "policy")
        return policy

    def tokenize(self, prompt: Prompt, opening: bool) -> list[int]:
        """Tokenise a prompt within the limits. `opening` adds what the model expects at a stream's start."""
        remedy = "send it over several turns of a session"
        if isinstance(prompt, str):
            self.check_size("prompt", [prompt], remedy)
            prompt = self.model.tokenizer.encode(prompt, opening=opening) if prompt else []
        check_limit("prompt", len(prompt), self.limits.tokens, "tokens", remedy)
        return list(prompt)

    def check_messages(self, messages: Sequence[Message]) -> None:
        """Refuse new messages that are too many or far too long, before they are rendered."""
        count = len(messages) + sum(len(message.calls) for message in messages)
        check_limit("messages", count, self.limits.messages, "new messages and tool calls", FEWER_MESSAGES)
        for message in messages:
            longest = max((len(call.id) for call in message.calls), default=0)
            check_limit("messages", longest, self.limits.call_id, "characters in a tool call's id", "shorten it")
        texts = [message.content + message.name + message.reasoning for message in messages]
        texts += [call.name + call.arguments for message in messages for call in message.calls]
        self.check_size("messages", texts, FEWER_MESSAGES)

    def check_size(self, param: str, texts: Sequence[str], remedy: str) -> None:
        """Refuse text that has far too many tokens, without tokenising it whole: that could take a gigabyte."""
        check_limit(param, sum(map(len, texts)), self.limits.characters, "characters", remedy)
        self._check_tokens(param, texts, remedy)

    def check_rendered(self, text: str) -> None:
        """As `check_size`, for messages together with the template's own text."""
        self._check_tokens("messages", [text], FEWER_MESSAGES)

    def _check_tokens(self, param: str, texts: Sequence[str], remedy: str) -> None:
        if 4 * sum(map(len, texts)) <= self.limits.tokens:
            return
        tokens = 0
        for text in texts:
            for at in range(0, len(text), PIECE_CHARACTERS):
                # A lone surrogate is reported later, with its place in the whole text.
                piece = text[at : at + PIECE_CHARACTERS].encode(errors="ignore").decode()
                tokens += len(self.model.tokenizer.inner.encode_batch_fast([piece])[0]) - 8  # a cut may add a few
                check_limit(param, tokens, self.limits.tokens, "tokens or more", remedy)
