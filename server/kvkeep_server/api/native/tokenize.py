"""POST /tokenize."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from kvkeep.session.fields import Strict
from kvkeep_server.api.caller import JsonRoute, PlainCaller

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(Strict):
    prompt: str


class TokenizeReply(BaseModel):
    token_ids: list[int]
    pieces: list[str] = Field(description="The text of each token.")


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, caller: PlainCaller) -> TokenizeReply:
    """The tokens that a text has as the first prompt of a session."""

    def reply() -> TokenizeReply:
        tokens = caller.service.toolkit.tokenize(body.prompt, opening=True)
        return TokenizeReply(token_ids=tokens, pieces=caller.service.model.tokenizer.pieces(tokens))

    return await caller.service.threads.run_on_text(caller.size, reply)
