"""POST /tokenize and /detokenize. Each takes the bodies of llama.cpp and vLLM too, and answers in all three shapes."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, SkipValidation
from pydantic_core import to_json

from kvkeep.chat.history import History
from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.replies.fields import MOST_LISTED_TOOLS, FormFields, FunctionTool, KwargsField
from kvkeep.errors import InputError, check_limit, check_token_ids
from kvkeep.session.fields import ContinueField, MessagesField, Strict
from kvkeep.session.requests import Generate
from kvkeep.session.results import unless_absent
from kvkeep_server import limits
from kvkeep_server.api.caller import JsonRoute, PlainCaller
from kvkeep_server.service import Service

router = APIRouter(route_class=JsonRoute)
ITEMS_AT_ONCE = 8192
ModelField = Annotated[str | None, Field(description="Any name: there is one model.")]
TokensField = Annotated[list[int], Field(fail_fast=True)] | None


class TokenizeBody(Strict):
    """What to tokenise. It must have exactly one of `prompt`, `content` and `messages`."""

    prompt: str | None = None
    content: str | None = Field(None, description="llama.cpp's name for prompt.")
    messages: SkipValidation[MessagesField | None] = Field(None, description="A history, for the chat template.")
    model: ModelField = None
    add_special_tokens: bool | None = Field(None, description="Add BOS and the like. Default: only to a prompt.")
    add_special: bool | None = Field(None, description="llama.cpp's name for add_special_tokens.")
    parse_special: bool = Field(True, description="false refuses a text that spells a special token.")
    with_pieces: bool = Field(False, description="Give each of `tokens` as its id and its piece.")
    return_token_strs: bool | None = None
    tools: list[FunctionTool] | None = Field(None, fail_fast=True, max_length=MOST_LISTED_TOOLS)
    chat_template_kwargs: KwargsField = None
    continue_final_message: ContinueField = None
    add_generation_prompt: bool | None = Field(None, description="false leaves out the header of the reply.")


class Piece(BaseModel):
    id: int
    piece: str | list[int] = Field(description="The token's text, or its bytes if they are not whole characters.")


class TokenizeReply(BaseModel):
    token_ids: list[int]
    pieces: list[str] = Field(description="The text of each token.")
    tokens: list[int] | list[Piece]
    count: int
    max_model_len: int
    token_strs: list[str] | None = unless_absent("With return_token_strs: each token's name in the vocabulary.")


class DetokenizeBody(Strict):
    tokens: TokensField = None
    token_ids: TokensField = Field(None, description="Another name for tokens.")
    model: ModelField = None


class DetokenizeReply(BaseModel):
    content: str = Field(description="The text, special tokens included.")
    prompt: str = Field(description="The same, under vLLM's name.")


@router.post("/tokenize", response_model=TokenizeReply)
async def tokenize(body: TokenizeBody, caller: PlainCaller) -> Response:
    """The tokens that a text or a history has at the start of a session."""
    service, tokenizer = caller.service, caller.service.model.tokenizer
    if sum(each is not None for each in (body.prompt, body.content, body.messages)) != 1:
        raise InputError("send one of prompt, content and messages", "prompt")

    def reply() -> str:
        ids = _text_tokens(body, service) if body.messages is None else _history_tokens(body, service)
        pieces = {id: _piece(id, service.toolkit.vocabulary.utf8(id)) for id in set(ids)} if body.with_pieces else None
        lists: dict[str, list[Any]] = {"token_ids": ids, "pieces": tokenizer.pieces(ids)}
        lists["tokens"] = [pieces[id] for id in ids] if pieces else ids
        if body.return_token_strs:
            lists["token_strs"] = [tokenizer.inner.id_to_token(id) for id in ids]
        fields = "".join(f'"{name}":{_json_list(items)},' for name, items in lists.items())
        return f'{{{fields}"count":{len(ids)},"max_model_len":{service.model.shape.context}}}'

    return Response(await service.threads.run_on_text(caller.size, reply), media_type="application/json")


def _json_list(items: list[Any]) -> str:
    """Write a list as JSON a part at a time. One call for a long list would hold the GIL, and stall the engine."""
    parts = (to_json(items[at : at + ITEMS_AT_ONCE])[1:-1].decode() for at in range(0, len(items), ITEMS_AT_ONCE))
    return f"[{','.join(parts)}]"


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, caller: PlainCaller) -> DetokenizeReply:
    """The text of some tokens."""
    if (body.tokens is None) == (body.token_ids is None):
        raise InputError("send one of tokens and token_ids", "tokens")
    tokens, model = body.tokens or body.token_ids or [], caller.service.model
    check_limit("tokens", len(tokens), limits.PROMPT_TOKENS, "ids", "send them in parts")
    check_token_ids("tokens", tokens, model.shape.vocabulary)
    # The batch method releases the GIL.
    [text] = await caller.service.threads.run_on_text(
        caller.size, lambda: model.tokenizer.inner.decode_batch([tokens], skip_special_tokens=False)
    )
    return DetokenizeReply(content=text, prompt=text)


def _text_tokens(body: TokenizeBody, service: Service) -> list[int]:
    for name in ("tools", "chat_template_kwargs"):
        if getattr(body, name):
            raise InputError(f"{name} goes with messages; send those, or leave it out", name)
    switches = (body.add_special_tokens, body.add_special, body.prompt is not None)
    tokens = service.toolkit.tokenize(body.prompt or body.content or "", next(on for on in switches if on is not None))
    if not body.parse_special:
        text, special = body.prompt or body.content or "", service.model.tokenizer.special
        if spelled := [special[token] for token in special.keys() & tokens if special[token] in text]:
            problem = f"parse_special is false, but a prompt always has {min(spelled)} as a special token"
            raise InputError(f"{problem}; send the text as messages, where it stays text", "parse_special")
    return tokens


def _history_tokens(body: TokenizeBody, service: Service) -> list[int]:
    if body.add_special_tokens or body.add_special:
        raise InputError(
            "the chat template adds the special tokens; leave out add_special_tokens", "add_special_tokens"
        )
    continues = body.continue_final_message
    request = Generate(
        History.of(read_messages(body.messages)),
        form=FormFields(tools=[tool.function for tool in body.tools or []]),
        template_kwargs=body.chat_template_kwargs or {},
        continue_final_message=False if continues is None and body.add_generation_prompt is not None else continues,
    )
    return service.operations.history_tokens(request, with_header=body.add_generation_prompt is not False)


def _piece(token: int, data: bytes) -> Piece:
    try:
        return Piece(id=token, piece=data.decode())
    except UnicodeDecodeError:
        return Piece(id=token, piece=list(data))
