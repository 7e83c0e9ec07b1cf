"""Builds the tokenizer that a GGUF file describes."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kvkeep.errors import ModelError

SPACE = "\u2581"  # as SentencePiece writes it
# A file only names the rule that cuts text into words. These are the rules' parts, and then the rules.
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
MARKS = r" ?[^\s\p{L}\p{N}]+"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{MARKS}|\s+(?!\S)|\s+"
LLAMA3 = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{MARKS}[\r\n]*|{GAPS}"
QWEN2 = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}|{MARKS}[\r\n]*|{GAPS}"
GPT4O = rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}|{MARKS}[\r\n/]*|{GAPS}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{MARKS}[\r\n/]*|{GAPS}"
SPLITS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "gpt-4o": [GPT4O],
    "tekken": [TEKKEN],
    **{name: [QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx")},
}
# These take a word that is in the vocabulary as it is, without merging, and begin a text with a BOS token by default.
WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken")
END_NAMES = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
MORE_END_NAMES = ("<eos>", "<EOT>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>")


def tokenizer_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own.get("model") not in ("gpt2", "llama"):
        raise ModelError(
            f"its tokenizer is of the kind {own.get('model')!r}; byte-level BPE and SentencePiece are supported"
        )
    return own


def build_tokenizer(own: dict[str, Any]) -> Tokenizer:
    tokens = own["tokens"]
    vocabulary, kinds = {token: id for id, token in enumerate(tokens)}, own.get("token_type", [])
    is_sentencepiece = own["model"] == "llama"
    tokenizer = _sentencepiece(own, vocabulary) if is_sentencepiece else _byte_level(own, vocabulary)
    strips = is_sentencepiece and own["general.architecture"] == "phi3"  # its markers swallow the space after them
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )
    if own.get("add_bos_token", is_sentencepiece or own.get("pre") in WHOLE_WORDS):
        first = {"id": "first", "ids": [own.get("bos_token_id", 1)], "tokens": [tokens[own.get("bos_token_id", 1)]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
    return tokenizer


def tokenizer_config(own: dict[str, Any]) -> dict[str, Any]:
    """What a chat template needs, and the end tokens that config.json does not list."""
    named = {f"{name}_token": own["tokens"][own[key]] for name in ("bos", "eos") if (key := f"{name}_token_id") in own}
    return named | {"chat_template": own.get("tokenizer.chat_template"), "eos_token_id": _more_end_tokens(own)}


def end_tokens(own: dict[str, Any]) -> list[int]:
    """A file names only one or two of them, so the usual ones count too, as they do in llama.cpp."""
    named = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    return sorted({*named, *(id for id, token in enumerate(own["tokens"]) if token in END_NAMES)})


def _more_end_tokens(own: dict[str, Any]) -> list[int]:
    """Return Ollama's list of end tokens, and the rarer ones that llama.cpp knows by name.

    They are apart from `end_tokens`, which goes into the model's fingerprint, so that they leave snapshots valid.
    """
    by_name = [id for id, token in enumerate(own["tokens"]) if token in MORE_END_NAMES]
    # In Qwen and Gemma </s> is an HTML tag, so it counts only as a control token.
    typed = enumerate(zip(own["tokens"], own.get("token_type", []), strict=False))
    return [*own.get("eos_token_ids", []), *by_name, *(id for id, each in typed if each == ("</s>", TokenType.CONTROL))]


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (name := own.get("pre")) not in SPLITS:
        raise ModelError(f"its pre-tokenizer {name!r} is not supported; these are: {', '.join(SPLITS)}")
    merges = [tuple(merge.split(" ", 1)) for merge in own.get("merges", [])]
    usable = [pair for pair in merges if all(part in vocabulary for part in (*pair, "".join(pair)))]
    tokenizer = Tokenizer(models.BPE(vocabulary, usable, ignore_merges=name in WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in SPLITS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """Build SentencePiece's model as BPE, whose merges are in the order of their results' scores."""
    scores = own.get("scores") or [0.0] * len(own["tokens"])
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in reversed(range(1, len(token)))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    has_prefix = own.get("add_space_prefix", own["general.architecture"] != "gemma3")  # Ollama's files do not say
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * has_prefix, normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return tokenizer
