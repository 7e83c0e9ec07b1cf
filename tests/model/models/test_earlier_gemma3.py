"""The shares and the session file in gemma3/format-1/ were written by e78b6b8, and are never made again.

That release's policies governed the sliding layers too, so both have shares for all six layers.
"""

import json

import kvkeep
from kvkeep.models.load import load_model
from paths import FIXTURES

FOLDER = FIXTURES / "gemma3/format-1"
[SHARES] = FOLDER.glob("shares/*.json")


def test_the_shares_are_found_for_their_model_and_give_those_of_its_global_layers(monkeypatch):
    monkeypatch.setattr("kvkeep.models.shares.user_data_path", lambda name: FOLDER)
    rows = json.loads(SHARES.read_text())["shares"]
    assert len(rows) == 6 and load_model(str(FOLDER / "model"), device="cpu").shares == (*rows[2], *rows[5])


def test_a_session_keeps_its_own_shares_even_without_their_file():
    expected = json.loads((FOLDER / "expected.json").read_text())
    with kvkeep.load(FOLDER / "model", device="cpu", threads=1, shares=SHARES) as calibrated:
        fresh = calibrated.session("fade:budget=40")
        fresh.generate(expected["stream"], max_tokens=0)
        heads = fresh.heads().heads
    with kvkeep.load(FOLDER / "model", device="cpu", threads=1) as runtime:
        session = runtime.open(FOLDER / "fade.kvkeep")
        assert (session.token_ids, session.cache.policy) == (expected["stream"], expected["policy"])
        session.generate(max_tokens=0)
        assert session.heads().heads == heads and len({head.entries for head in heads}) > 1
