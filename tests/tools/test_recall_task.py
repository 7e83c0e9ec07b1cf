"""`kvkeep compare --task recall`. A random model answers nothing, but what is recalled for it can be checked."""

import json

import pytest

from commands import kvkeep
from kvkeep.conversation.recall.terms import terms
from kvkeep.errors import InputError
from kvkeep.quality.facts import KINDS, invent, plant, says
from tiny import checkpoint

MOST_FACTS = sum(len(kind.subjects.split(",")) for kind in KINDS)
TEXT = "Rain fell over distant mountains. Nobody travelled that evening. " * 70


def test_facts_follow_the_seed_and_only_their_statements_give_them_away():
    facts = invent(MOST_FACTS, 3)
    assert facts == invent(MOST_FACTS, 3) != invent(MOST_FACTS, 4)
    for fact in facts:
        assert [other for other in facts if says(other.statement + other.correction, fact.answer)] == [fact]
        assert not says(fact.question + fact.reworded, fact.answer) and says(fact.correction, fact.corrected)
        assert len(set(terms(fact.reworded)) & set(terms(fact.statement))) == 1


def test_planting_loses_no_text_and_breaks_no_sentence():
    planted = plant(TEXT, ["One.", "Two."], 900)
    assert planted.replace(" One.", "").replace(" Two.", "") == TEXT
    assert 300 <= planted.index(". One. ") < 600 <= planted.index(". Two. ") < 900


def test_the_command_asks_with_recall_and_without(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    flags = ["--model", checkpoint(), "--out", tmp_path, "--policy", "sink:window=400,recall=200", "--seed", 1]
    printed = kvkeep("compare", text, "--task", "recall", *flags)
    full, without, recalling = json.loads((tmp_path / "recall.json").read_text())["results"]
    assert (full["policy"], without["policy"]) == ("full", "sink:first=4,window=400")
    assert full["tokens_read"] < 512 < without["tokens_read"] and 0 < len(full["answers"]) < 50
    assert not any(answer["recalled"] for answer in without["answers"])
    assert all(answer["recalled"] for answer in recalling["answers"] if answer["kind"] != "reworded")
    assert "0 of 20 (20)" in printed and (tmp_path / "recall.png").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--task", "recall", "--gap", 1], "--gap means nothing"),
        (["--task", "recall", "--policy", "sink:window=64", "--budget", 32], "--budget would do nothing"),
        (["--seed", 1], "--seed means nothing"),
        (["--task", "recall", "--end", 100], "--end must be from 512"),
        (["--task", "recall", "--end", 9000], "fewer than 9,000"),
    ],
)
def test_what_it_refuses(flags, words, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    with pytest.raises(InputError, match=words):
        kvkeep("compare", text, "--model", checkpoint(), "--out", tmp_path, *flags)
