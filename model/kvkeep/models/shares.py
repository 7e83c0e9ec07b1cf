"""A model's shares: how much of a cache each of its KV heads needs. `kvkeep calibrate` finds them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import BaseModel, Field, ValidationError

from kvkeep.backends.shape import Shape
from kvkeep.errors import InputError
from kvkeep.text.files import read_text

FORMAT = 1
SHIPPED = Path(__file__).parent / "calibrated"

Share = Annotated[int, Field(ge=1, lt=1 << 32)]
Shares = tuple[int, ...]  # one for each of the model's `cache_heads`. Only their proportions matter.


class SharesFile(BaseModel):
    format_version: int
    model: str  # for people to read
    weights: str  # see `ModelFiles.shares_key`
    shares: list[list[Share]]  # [layers, kv_heads]


def own_shares_path(digest: str) -> Path:
    """The path to which `calibrate` writes by default, and at which loading that model looks first."""
    return user_data_path("kvkeep") / "shares" / f"{digest[:16]}.json"


def find_shares(digest: str, shape: Shape, given: Path | None) -> Shares | None:
    """Read the shares of the given file, else the user's own for this model, else those that come with kvkeep."""
    own = own_shares_path(digest)
    path = given or (own if own.exists() else None)
    path = path or next((each for each in sorted(SHIPPED.glob("*.json")) if _read(each).weights == digest), None)
    if path is None:
        return None
    found = _read(path)
    rows = growing_rows(found.shares, shape)
    if [len(row) for row in rows] != [shape.kv_heads] * shape.layers:
        problem = f"{path} is for {found.model!r:.200}, not for {shape.layers} layers of {shape.kv_heads} K/V heads"
        raise InputError(f"{problem}; run kvkeep calibrate on this model", "shares")
    return tuple(share for row in rows for share in row)


def growing_rows(rows: Sequence[Sequence[int]], shape: Shape) -> Sequence[Sequence[int]]:
    """Keep the rows of the growing layers. Earlier releases wrote a row of shares for each sliding layer too."""
    return [rows[layer] for layer in shape.growing_layers] if len(rows) == shape.depth else rows


def encode_shares(model: str, digest: str, shares: Sequence[Sequence[int]]) -> str:
    """JSON, with a line for each layer."""
    opening = json.dumps({"format_version": FORMAT, "model": model, "weights": digest}, indent=2).removesuffix("\n}")
    layers = ",\n".join(f"    {json.dumps(layer)}" for layer in shares)
    return f'{opening},\n  "shares": [\n{layers}\n  ]\n}}\n'


def _read(path: Path) -> SharesFile:
    try:
        found = SharesFile.model_validate_json(read_text(path))
    except ValidationError as error:
        fault = error.errors()[0]
        reason = ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
        raise InputError(f"{path} is not a shares file ({reason}); kvkeep calibrate writes one", "shares") from error
    if found.format_version > FORMAT:
        raise InputError(f"{path} has format {found.format_version}, from a later kvkeep; upgrade kvkeep", "shares")
    return found
