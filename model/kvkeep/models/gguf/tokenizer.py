"""Builds the tokenizer that a GGUF file describes."""

import logging
import re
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
QWEN35 = rf"{ENDINGS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{GAPS}"
GPT4O = rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}|{MARKS}[\r\n/]*|{GAPS}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{MARKS}[\r\n/]*|{GAPS}"
SPLITS = {
    "gpt-2": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "gpt-4o": [GPT4O],
    "qwen35": [QWEN35],
    **{name: [TEKKEN] for name in ("tekken", "pixtral")},
    **{name: [QWEN2] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "lfm2")},
}
# These take a word that is in the vocabulary as it is, without merging, and begin a text with a BOS token by default.
WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")
END_NAMES = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
MORE_END_NAMES = (
    *("<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<EOT>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# These are special tokens in the original models. A file may type them as text, so that llama.cpp prints them.
MARKER_NAMES = (
    *("<start_of_turn>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>"),
    *('<|"|>', "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"),
)
BRACKETED = re.compile(r"<.+>|\[.+\]")


def tokenizer_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata, with the tokenizer's keys under their short names."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if own.get("model") not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"its tokenizer is of the kind {own.get('model')!r}; "
            "byte-level BPE, SentencePiece and Gemma 4's BPE are supported"
        )
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        if own.get(key):
            raise ModelError(f"its metadata sets tokenizer.ggml.{key}, which is not supported; use another GGUF file")
    _check_fields(own)
    return own


def build_tokenizer(own: dict[str, Any]) -> Tokenizer:
    tokens = own["tokens"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}[own["model"]](own, vocabulary)
    tokenizer.add_tokens(_added_tokens(own))
    # Gemma 4 needs its BOS token, although early files of it say otherwise.
    if own["model"] == "gemma4" or own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in WHOLE_WORDS):
        if (bos := own.get("bos_token_id", 1)) >= len(tokens):
            raise ModelError("its metadata lacks tokenizer.ggml.bos_token_id; use another GGUF file of this model")
        first = {"id": "first", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
    return tokenizer


def tokenizer_config(own: dict[str, Any]) -> dict[str, Any]:
    """What a chat template needs, and the end tokens that config.json does not list."""
    named = {f"{name}_token": own["tokens"][own[key]] for name in ("bos", "eos") if (key := f"{name}_token_id") in own}
    templates = {"default": own.get("tokenizer.chat_template"), "tool_use": own.get("tokenizer.chat_template.tool_use")}
    return named | {"chat_template": templates, "eos_token_id": _more_end_tokens(own)}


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


def _check_fields(own: dict[str, Any]) -> None:
    lists = {"tokens": str, "merges": str, "token_type": int, "scores": float | int}
    lists |= {"eos_token_ids": int, "suppress_tokens": int}
    for key, kind in lists.items():
        values = own.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
            raise ModelError(f"its tokenizer.ggml.{key} is not a list of the right kind; download it again")
    for key in ("tokenizer.ggml.pre", "tokenizer.chat_template"):
        if not isinstance(own.get(key.removeprefix("tokenizer.ggml."), ""), str):
            raise ModelError(f"its {key} is not text; download it again")
    if not (size := len(own.get("tokens", []))):
        raise ModelError("its metadata lacks tokenizer.ggml.tokens; use another GGUF file")
    for key in ("token_type", "scores"):
        if key in own and len(own[key]) != size:
            raise ModelError(
                f"its tokenizer.ggml.{key} has {len(own[key])} values for {size} tokens; download it again"
            )
    for key in ("bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id"):
        if key in own and not (isinstance(own[key], int) and 0 <= own[key] < size):
            del own[key]  # llama.cpp also goes on without it
            logging.getLogger("kvkeep").warning("ignoring tokenizer.ggml.%s, which is not the id of a token", key)


def _added_tokens(own: dict[str, Any]) -> list[AddedToken]:
    """Return the tokens that are matched whole in a text, before it is cut into words.

    Some files type a marker such as <eos> as normal text. A chat template's markers would then be spelled out.
    """
    tokens = own["tokens"]
    named = [own.get("bos_token_id", -1), *end_tokens(own), *_more_end_tokens(own)]
    markers = {*MARKER_NAMES, *filter(BRACKETED.fullmatch, (tokens[id] for id in named if 0 <= id < len(tokens)))}
    strips = own["model"] == "llama" and own["general.architecture"] == "phi3"  # its markers swallow the next space
    added = []
    for token, kind in zip(tokens, own.get("token_type") or [TokenType.NORMAL] * len(tokens), strict=True):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or token in markers
        if is_special or kind == TokenType.USER_DEFINED:
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _listed_merges(own: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in own.get("merges", []))
    return [pair for pair in pairs if all(part in vocabulary for part in (*pair, "".join(pair)))]


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (name := own.get("pre", "default")) in ("default", ""):
        # A guess would run, and would quietly cut numbers and spaces otherwise than in training.
        raise ModelError(
            "it does not say how its text is cut into words (tokenizer.ggml.pre); "
            "download a newer file, or run `gguf-new-metadata --pre-tokenizer NAME OLD.gguf NEW.gguf`, "
            f"where NAME is llama-bpe for Llama 3, qwen2 for Qwen2, or another of {', '.join(SPLITS)}"
        )
    if name not in SPLITS:
        raise ModelError(f"its pre-tokenizer {name!r} is not supported; these are: {', '.join(SPLITS)}")
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(own, vocabulary), ignore_merges=name in WHOLE_WORDS))
    if own.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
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
    has_prefix = own.get("add_space_prefix", not own["general.architecture"].startswith("gemma"))  # Ollama's do not say
    return _character_level(vocabulary, merges, bool(has_prefix))


def _gemma4(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    return _character_level(vocabulary, _listed_merges(own, vocabulary), has_prefix=False)


def _character_level(vocabulary: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool) -> Tokenizer:
    """Build BPE over a whole text's characters. A character outside the vocabulary becomes its bytes."""
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * has_prefix, normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return tokenizer
