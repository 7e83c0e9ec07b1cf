"""Compares kvkeep's GGUF tokenizers and end tokens with llama.cpp's. It needs the `bench` extra.

python benchmarks/gguf_tokenizers.py path/to/llama.cpp

llama.cpp's source has real vocabularies, with texts and the ids that the original tokenizers gave for them. It has none
for gpt-oss, LFM2 or Tekken, so their rules run on Llama 3's vocabulary, in both programs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp as llama

from kvkeep.models.end_tokens import find_end_tokens
from kvkeep.models.gguf.header import read_header
from kvkeep.models.gguf.tokenizer import build_tokenizer, end_tokens, tokenizer_config, tokenizer_fields
from kvkeep.text.tokenizer import Tokenizer

REAL = ("gemma-4", "qwen35", "qwen2", "llama-bpe", "llama-spm", "gpt-2")
# For each rule that has no vocabulary of its own: the special tokens of a model that uses it.
BORROWED = {
    "gpt-4o": ["<|start|>", "<|end|>", "<|return|>", "<|call|>", "<|endoftext|>"],
    "lfm2": ["<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"],
    "tekken": ["</s>", "[INST]", "[TOOL_CALLS]"],
}
SEPARATOR = "\n__ggml_vocab_test__\n"


def with_rule(source: Path, rule: str, target: Path) -> Path:
    """Write the vocabulary again, with another rule for words and with that rule's special tokens as its last."""
    metadata, special = read_header([source])[0], BORROWED[rule]
    out = gguf.GGUFWriter(target, "llama")
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(rule)
    out.add_token_list(metadata["tokenizer.ggml.tokens"][: -len(special)] + special)
    out.add_token_types(metadata["tokenizer.ggml.token_type"])
    out.add_token_merges(metadata["tokenizer.ggml.merges"])
    out.add_bos_token_id(metadata["tokenizer.ggml.bos_token_id"])
    out.add_eos_token_id(metadata["tokenizer.ggml.eos_token_id"])
    for step in (out.write_header_to_file, out.write_kv_data_to_file, out.close):
        step()
    return target


def compare(path: Path, texts: list[str], scratch: Path) -> bool:
    """Print how the two programs differ on one vocabulary. Return True if all ids agree."""
    fields = tokenizer_fields(read_header([path])[0])
    build_tokenizer(fields).save(str(scratch / "tokenizer.json"))
    ours, theirs = Tokenizer(scratch, len(fields["tokens"])), llama.Llama(str(path), vocab_only=True, verbose=False)
    wrong = sum(ours.encode(text, opening=True) != theirs.tokenize(text.encode(), special=True) for text in texts)
    report = f"{path.stem}: {len(texts) - wrong} of {len(texts)} texts as in llama.cpp"
    if (inputs := Path(f"{path}.inp")).exists():
        expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
        right = sum(ours.encode(text) == ids for text, ids in zip(read_texts(inputs), expected, strict=True))
        report, wrong = f"{report}; {right} of {len(expected)} test vectors", wrong + len(expected) - right
    named = {"eos_token_id": [*end_tokens(fields), *tokenizer_config(fields)["eos_token_id"]]}
    ends, vocabulary = find_end_tokens(scratch, named, ours), llama.llama_model_get_vocab(theirs.model)
    their_ends = {id for id in range(ours.size) if llama.llama_vocab_is_eog(vocabulary, id)}
    groups = {"ends": ends & their_ends, "only kvkeep's": ends - their_ends, "only llama.cpp's": their_ends - ends}
    lists = [f"{name} {' '.join(fields['tokens'][id] for id in sorted(ids))}" for name, ids in groups.items() if ids]
    print("; ".join([report, *lists]), flush=True)
    return not wrong


def read_texts(path: Path) -> list[str]:
    return path.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder of llama.cpp's source")
    models = parser.parse_args().source / "models"
    texts = sorted({text for path in models.glob("ggml-vocab-*.inp") for text in read_texts(path)})
    with tempfile.TemporaryDirectory() as folder:
        paths = [models / f"ggml-vocab-{name}.gguf" for name in REAL]
        paths += [with_rule(models / "ggml-vocab-llama-bpe.gguf", rule, Path(folder, rule)) for rule in BORROWED]
        agreed = [compare(path, texts, Path(folder)) for path in paths]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
