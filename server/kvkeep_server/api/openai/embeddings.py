"""POST /v1/embeddings."""

import base64
import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from kvkeep.session.results import unless_absent
from kvkeep_server.api.caller import PlainCaller
from kvkeep_server.api.openai.fields import OpenAIRoute
from kvkeep_server.api.unused_fields import EMPTY, Fates, check_fields
from kvkeep_server.embeddings import Embed

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)
FATES = Fates(
    inert=("user", "request_id", "keep_alive"),
    hints={},
    refused={
        "add_special_tokens": (True,),
        "normalize": (True,),
        "use_activation": (True,),
        "embd_normalize": (2,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "truncation_side": ("right",),
        "messages": EMPTY,
    },
)
Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class EmbeddingsBody(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    input: Text | Annotated[list[Text | Tokens], Field(min_length=1, fail_fast=True)] | Tokens = Field(
        description="Text or the embedding model's token ids, or a list of either."
    )
    model: str | None = Field(None, description="Any name: the model is the server's --embedding-model.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keep so many, and scale the vector to a length of 1.")
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="Cut each text. -1: to the model's maximum.")
    truncate: bool | None = Field(None, description="Ollama's form of truncate_prompt_tokens: -1.")


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingsUsage
    warnings: list[str] | None = unless_absent("The request's fields that were left out.")


@router.post("/embeddings", response_model=EmbeddingsReply)
async def embeddings(body: EmbeddingsBody, caller: PlainCaller) -> Response:
    """Embed texts with the server's embedding model, which is loaded at first use."""
    service, warnings = caller.service, check_fields(body.model_extra or {}, EmbeddingsBody.model_fields, FATES)
    inputs: Any = [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input
    write = _as_base64 if body.encoding_format == "base64" else _as_floats
    truncate_to = body.truncate_prompt_tokens or (-1 if body.truncate else None)
    vectors, count = await caller.run(service.embeddings.embed, Embed(inputs, write, body.dimensions, truncate_to))
    # The vectors are JSON already. Writing a large batch in one call would hold the GIL, and so stall the engine.
    data = ",".join(f'{{"object":"embedding","index":{at},"embedding":{each}}}' for at, each in enumerate(vectors))
    rest = {"model": service.embedding_model.name, "usage": {"prompt_tokens": count, "total_tokens": count}}
    ending = json.dumps(rest | ({"warnings": warnings} if warnings else {})).removeprefix("{")
    return Response(f'{{"object":"list","data":[{data}],{ending}', media_type="application/json")


def _as_floats(vector: NDArray[Any]) -> str:
    return json.dumps(vector.tolist(), separators=(",", ":"), allow_nan=False)


def _as_base64(vector: NDArray[Any]) -> str:
    return json.dumps(base64.b64encode(vector.astype("<f4").tobytes()).decode())
