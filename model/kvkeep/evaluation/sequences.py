"""Cuts a text into the token sequences that are measured."""

from kvkeep.text.tokenizer import Tokenizer


def first_tokens(tokenizer: Tokenizer, text: str, source: str, count: int) -> list[int]:
    """Fewer if the text has fewer. A long text is not tokenised to its end."""
    tokenizer.check(text, source)
    # Cutting a text can change its last few tokens, so take well over what is needed.
    characters = 8 * count + 1024
    while len(tokens := tokenizer.encode(text[:characters])) < count + 64 and characters < len(text):
        characters *= 2
    return tokens[:count]


def cut(tokenizer: Tokenizer, tokens: list[int], length: int) -> list[list[int]]:
    """Whole sequences of `length`, one after another. Each opens as the model expects, as with a BOS token."""
    start = opening(tokenizer)
    body = length - len(start)
    return [start + tokens[at : at + body] for at in range(0, len(tokens) - body + 1, body)]


def opening(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode("", opening=True)
