"""`kvkeep compare CHATS.json --task recall`. A random model answers nothing, but what is recalled can be checked."""

import json

import pytest

from commands import kvkeep
from kvkeep.errors import InputError
from kvkeep.evaluation.compare.chat_recall import token_f1
from tiny import chat_checkpoint, checkpoint


def chat_file(folder, **changes):
    texts = ["I keep a parrot called Momo.", "How nice.", "My flat is in Graz.", *["Rain fell all evening."] * 40]
    turns = [{"id": at, "speaker": ["Ada", "Bo"][at % 2], "text": text} for at, text in enumerate(texts)]
    questions = [
        {"question": "What is Ada's parrot called?", "answer": "Momo", "evidence": [0]},
        {"question": "Which parrot?", "answer": 1, "evidence": [0, 20]},
        {"question": "Thanks!", "answer": ""},
    ]
    chats = [{"id": "one", "turns": turns, "questions": questions} | changes]
    (path := folder / "chats.json").write_text(json.dumps({"conversations": chats}), encoding="utf-8-sig")
    return path


def test_real_chats_give_the_share_of_evidence_and_needless_recalls(tmp_path):
    flags = ["--model", chat_checkpoint(), "--out", tmp_path, "--policy", "sink:window=240,recall=120", "--answers", 2]
    printed = kvkeep("compare", chat_file(tmp_path), "--task", "recall", *flags)
    full, without, recalling = json.loads((tmp_path / "recall-chats.json").read_text())["results"]
    assert [[each["evidence_recalled"] for each in row["answers"]] for row in (full, without, recalling)] == [
        [0, 0, None],
        [0, 0, None],
        [1, 0.5, None],
    ]
    pasted = [[each["evidence_recalled_pasted"] for each in row["answers"]] for row in (without, recalling)]
    assert pasted == [[0, 0, None], [1, 0.5, None]]
    assert [each["f1"] is not None for each in recalling["answers"]] == [True, True, False]
    assert "0.750" in printed and "0 of 1" in printed and (tmp_path / "recall-chats.png").exists()


def test_f1_counts_words_without_case_punctuation_or_articles():
    assert token_f1("It is the Red barn, red!", "a red barn") == pytest.approx(2 * (2 / 5 * 1) / (2 / 5 + 1))
    assert token_f1("", "") == 0


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"turns": [{"id": 1, "speaker": "a"}]}, [], r"conversations\[0\].turns\[0\].text"),
        ({"questions": [{"question": "a", "answer": "b", "evidence": ["D9"]}]}, [], "no turn 'D9'"),
        ({}, ["--chat", "two"], "no chat 'two'; it has one"),
        ({}, ["--seed", 1], "with a file of chats"),
    ],
)
def test_a_bad_file_of_chats_is_refused_with_the_place(tmp_path, changes, flags, words):
    with pytest.raises(InputError, match=words):
        kvkeep("compare", chat_file(tmp_path, **changes), "--task", "recall", "--model", checkpoint(), *flags)
