"""Finds the tokens that end a reply."""

from pathlib import Path
from typing import Any

from kvkeep.models.tensors import read_json
from kvkeep.text.tokenizer import Tokenizer

FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
# In gpt-oss's format, Harmony, a reply has several messages. <|end|> closes one, and only these two end the reply.
HARMONY_ENDS, HARMONY_MESSAGE_END = ("<|return|>", "<|call|>"), "<|end|>"


def find_end_tokens(folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> frozenset[int]:
    """Return each end token that any of the model's files names, since a fine-tune often updates only one of them.

    `config` is the text model's, which config.json may hold inside another.
    """
    ids: list[object] = []
    for file in (config, *(read_json(folder / name) for name in FILES)):
        given = file.get("eos_token_id")
        ids += given if isinstance(given, list) else [given]
        for token in map(file.get, ("eos_token", "eot_token", "eom_token")):
            text = token.get("content") if isinstance(token, dict) else token
            if isinstance(text, str):
                ids.append(tokenizer.inner.token_to_id(text))
    harmony_ends = [tokenizer.inner.token_to_id(text) for text in HARMONY_ENDS]
    if None not in harmony_ends:
        ids = [*harmony_ends, *(id for id in ids if id != tokenizer.inner.token_to_id(HARMONY_MESSAGE_END))]
    # An id outside the vocabulary is never sampled, and a grammar or a logit bias cannot take it.
    return frozenset(id for id in ids if isinstance(id, int) and 0 <= id < tokenizer.size)
