import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.text.stream import Detokenizer, StopFilter
from tiny import tiny

TEXT = "안녕 👩‍👩‍👧 café, ok"
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def sentencepiece_style():
    """Spaces belong to words, and unknown characters fall back to bytes, as in Llama 2 and Mistral."""
    vocabulary = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁cafok,")
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, [], byte_fallback=True)
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    kinds = tokenizers.decoders
    inner.decoder = kinds.Sequence([kinds.Replace("▁", " "), kinds.ByteFallback(), kinds.Fuse(), kinds.Strip(" ", 1)])
    return inner


@pytest.mark.parametrize("make", [lambda: tiny().tokenizer.inner, sentencepiece_style])
def test_deltas_are_whole_characters_wherever_a_turn_ends(make):
    inner = make()
    tokens = inner.encode(TEXT).ids
    for cut in range(len(tokens)):
        first, second = Detokenizer(inner.decode, []), Detokenizer(inner.decode, tokens[:cut])
        assert "".join([*map(first.add, tokens[:cut]), *map(second.add, tokens[cut:])]) == TEXT


def test_bytes_that_are_no_character_are_not_held_for_ever():
    tokenizer = tiny().tokenizer
    stray, detokenizer = tokenizer.encode("é")[1], Detokenizer(tokenizer.decode, [])
    deltas = [detokenizer.add(token) for token in [*[stray] * 100, *tokenizer.encode("é!")]]
    assert "".join(deltas) == "\ufffd" * 100 + "é!"
    assert len("".join(deltas[:100])) > 60


@quick
@given(st.lists(st.text("ab", max_size=3), max_size=10), st.lists(st.text("ab", min_size=1, max_size=5), max_size=2))
def test_stop_strings_are_never_sent_and_nothing_else_is_held(deltas, stops):
    stopper, seen, sent = StopFilter(stops), "", ""
    for delta in deltas:
        seen, sent = seen + delta, sent + stopper.add(delta)
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert stopper.stopped and sent == seen[: min(found)]
            return
        longest = max((n for stop in stops for n in range(len(stop)) if seen.endswith(stop[:n])), default=0)
        assert (sent + stopper.held, len(stopper.held), stopper.stopped) == (seen, longest, False)
