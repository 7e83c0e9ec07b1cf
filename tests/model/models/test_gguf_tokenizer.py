"""The tokenizers and end tokens of GGUF files. benchmarks/gguf_tokenizers.py compares real ones with llama.cpp."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from gguf import TokenType

from gguf_files import write_gguf
from kvkeep.errors import ModelError
from kvkeep.models.end_tokens import find_end_tokens
from kvkeep.models.gguf import opening
from kvkeep.models.gguf.tokenizer import build_tokenizer
from kvkeep.models.load import open_model_files
from tiny import checkpoint, tiny

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEXT = "नमस्ते दुनिया! Cafe\u0301's 12345 ÉCOLEs\n\n  it's\ta/b//\nสวัสดี  x"


@pytest.fixture
def open_with(tmp_path, monkeypatch):
    """Gives a function that opens a GGUF file with these tokenizer keys, and with these tokens as its last ones."""
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path / "cache")

    def open_with(last=(), kind=TokenType.NORMAL, **keys):
        usual = 259 - len(last)
        tokens = [*map(tiny().tokenizer.inner.id_to_token, range(usual)), *last]
        keys = {"tokens": tokens, "token_type": [3] * 3 + [1] * (usual - 3) + [int(kind)] * len(last)} | keys
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        return open_model_files(write_gguf(checkpoint(), path, metadata=metadata))

    return open_with


def ends_of(files):
    return find_end_tokens(files.folder, files.config, files.tokenizer)


def test_sentencepiece_joins_the_best_scored_pair_first_and_falls_back_on_bytes():
    scores = {"\u2581": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "\u2581a": -3, "\u2581ab": -4}
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    fields = {
        "model": "llama",
        "general.architecture": "llama",
        "tokens": tokens,
        "scores": [0] * 258 + [*scores.values()],
    }
    tokenizer = build_tokenizer(fields | {"token_type": [2, 3] + [6] * 256 + [1] * len(scores)})
    encoded = tokenizer.encode("abc ab\u00e9")
    assert encoded.tokens == ["<s>", "\u2581a", "bc", "\u2581ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.ids) == "abc ab\u00e9"


def test_gemmas_tokenizer_adds_no_space_where_the_file_does_not_say():
    fields = {"model": "llama", "general.architecture": "gemma3", "tokens": ["<eos>", "<bos>", "\u2581", "a"]}
    assert build_tokenizer(fields).encode("a a").tokens == ["<bos>", "a", "\u2581", "a"]


def test_gemma_4s_tokenizer_agrees_with_transformers():
    merges = [("\n", "\n"), ("b", "c"), ("\u2581", "a"), ("a", "b"), ("\u2581a", "b"), ("\u2581", "\u2581")]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *BYTES, *"abc\n\u2581", *map("".join, merges)]
    original = transformers.GemmaTokenizer({token: id for id, token in enumerate(tokens)}, merges)
    fields = {"model": "gemma4", "tokens": tokens, "merges": [*map(" ".join, merges)]}
    # Early files set add_bos_token to false, which is wrong for this model.
    tokenizer = build_tokenizer(fields | {"bos_token_id": 2, "add_bos_token": False})
    text = "abc ab  abc\n\n\n\u00e9 "
    ids = tokenizer.encode(text).ids
    assert ids == [2, *original.encode(text, add_special_tokens=False)] and tokenizer.decode(ids) == text


def test_qwen_3_5s_words_and_normal_form_agree_with_transformers():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    original = transformers.Qwen3_5Tokenizer({token: id for id, token in enumerate(alphabet)}, []).backend_tokenizer
    tokenizer = build_tokenizer({"model": "gpt2", "pre": "qwen35", "normalizer.nfc": True, "tokens": alphabet})
    found, expected = tokenizer.encode(TEXT), original.encode(TEXT)
    assert (found.ids, found.word_ids) == (expected.ids, expected.word_ids)


@pytest.mark.parametrize(
    ("pre", "words"), [("lfm2", ["aB", "123", "4", "/\n", "/"]), ("pixtral", ["a", "B", "1", "2", "3", "4", "/\n/"])]
)
def test_lfm2_and_tekken_cut_words_their_own_way_and_begin_with_bos(pre, words):
    tokens = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer, text = (
        build_tokenizer({"model": "gpt2", "pre": pre, "tokens": tokens, "bos_token_id": 0}),
        "".join(words),
    )
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words
    assert tokenizer.encode(text).ids[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("pre", [None, "default"])
def test_a_file_without_a_pre_tokenizer_gets_a_command_that_repairs_it(pre, open_with, tmp_path):
    with pytest.raises(ModelError, match="NAME is llama-bpe for Llama 3") as refusal:
        open_with(pre=pre)
    program, *arguments = re.search("`(.*)`", str(refusal.value))[1].split()
    values = {"NAME": "smollm", "OLD.gguf": tmp_path / "0.gguf", "NEW.gguf": tmp_path / "new.gguf"}
    command = [Path(sys.executable).with_name(program), *(values.get(each, each) for each in arguments)]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert open_model_files(str(values["NEW.gguf"])).tokenizer.encode(TEXT) == tiny().tokenizer.encode(TEXT)


@pytest.mark.parametrize(
    ("keys", "text", "kind", "ends"),
    [
        ({"eot_token_id": 258}, "ab", TokenType.NORMAL, True),
        ({"eom_token_id": 258}, "ab", TokenType.NORMAL, True),
        ({"eos_token_ids": [2, 258]}, "ab", TokenType.NORMAL, True),
        ({}, "<eos>", TokenType.NORMAL, True),
        ({}, "<turn|>", TokenType.CONTROL, True),
        ({}, "<|tool_response>", TokenType.USER_DEFINED, True),
        ({}, "<|end|>", TokenType.CONTROL, True),
        ({}, "</s>", TokenType.CONTROL, True),
        ({}, "</s>", TokenType.USER_DEFINED, False),
    ],
)
def test_end_tokens_are_found_by_id_and_by_name(keys, text, kind, ends, open_with):
    assert ends_of(open_with([text], kind, **keys)) == ({0, 2, 258} if ends else {0, 2})


@pytest.mark.parametrize("keys", [{}, {"eot_token_id": 256}])
def test_in_harmony_the_end_of_a_message_is_not_the_end_of_the_reply(keys, open_with):
    assert ends_of(open_with(["<|end|>", "<|return|>", "<|call|>"], TokenType.CONTROL, **keys)) == {0, 2, 257, 258}


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED])
@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("<eos>", {}),
        ("<start_of_turn>", {}),
        ("<|tool_call>", {}),
        ("[STOP]", {"eos_token_id": 258}),
        ("<bos>", {"bos_token_id": 258}),
    ],
)
def test_a_marker_that_is_typed_as_text_is_one_special_token(text, keys, kind, open_with):
    tokenizer = open_with([text], kind, **keys).tokenizer
    assert tokenizer.encode(text) == [258] and tokenizer.special[258] == text and tokenizer.decode([258]) == ""


def test_a_word_that_ends_replies_stays_text(open_with):
    assert open_with(["ab"], eot_token_id=258).tokenizer.decode([258]) == "ab"


@pytest.mark.parametrize(
    ("key", "value"),
    [("tokens", None), ("tokens", [1, 2]), ("merges", "a b"), ("token_type", [1]), ("eos_token_ids", 2), ("pre", [1])],
)
def test_a_malformed_vocabulary_is_refused_by_its_key(key, value, open_with):
    with pytest.raises(ModelError, match=f"tokenizer.ggml.{key}"):
        open_with(**{key: value})


@pytest.mark.parametrize("value", [-1, 259, "2"])
def test_an_id_that_is_no_token_is_ignored_with_a_warning(value, open_with, caplog):
    assert ends_of(open_with(eot_token_id=value, bos_token_id=value)) == {0, 2}
    assert "ignoring tokenizer.ggml.eot_token_id" in caplog.text
