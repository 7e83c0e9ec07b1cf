import json
import shutil
import string

import pytest
import torch

from commands import kvkeep
from kvkeep.errors import InputError, ModelError
from kvkeep.evaluation.train import folder
from kvkeep.evaluation.train.fit import fit, held_out_loss, split
from kvkeep.evaluation.train.folder import save_model
from kvkeep.evaluation.train.network import Network, Sizes
from kvkeep.models.load import load_model
from paths import FIXTURES
from tiny import logprobs, run

FORMAT_1 = FIXTURES / "evaluation/format-1"
TEXT = "".join(f"{number} squared is {number**2}.\n" for number in range(150))
SMALL = Sizes(layers=2, width=16, heads=2)


def train(tmp_path, out, data=None, *flags):
    (text := tmp_path / "text.txt").write_bytes(TEXT.encode() if data is None else data)
    return kvkeep("train", text, "--out", tmp_path / out, "--steps", 2, "--threads", 1, *flags)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_the_command_saves_the_model_with_the_last_tenth(tmp_path):
    assert train(tmp_path, "new/model").startswith("637,156 parameters")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model"]
    assert (tmp_path / "new/model/held-out.txt").read_text() == TEXT[-(len(TEXT) // 10) :]
    model = load_model(str(tmp_path / "new/model"), device="cpu", threads=1)
    assert model.backend.entry_bytes == 3072
    assert model.tokenizer.encode(string.printable, opening=True) == list(range(100))
    assert model.tokenizer.decode(range(100)) == string.printable
    assert len(run(model, model.tokenizer.encode("12 "), "sink", max_tokens=200).text) == 200


def test_the_seed_decides_the_model_and_a_bom_or_crlf_does_not(tmp_path):
    train(tmp_path, "clean")
    train(tmp_path, "windows", TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    train(tmp_path, "other", None, "--seed", 1)
    assert contents(tmp_path / "clean") == contents(tmp_path / "windows") != contents(tmp_path / "other")


def test_it_learns_and_the_engine_runs_what_was_trained(tmp_path):
    corpus, losses = split(TEXT, "text", SMALL), []
    network = fit(corpus, SMALL, 100, 0, losses.append)
    assert held_out_loss(network, corpus) < losses[0] - 0.5
    save_model(tmp_path, network, corpus.held_out)
    model = load_model(str(tmp_path), device="cpu", threads=1)
    tokens = model.tokenizer.encode(corpus.held_out[:128])
    expected = network(torch.tensor([tokens]))[0, :-1].log_softmax(-1)
    assert (logprobs(model, tokens, "full") - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [(TEXT[:2559], "2,559 characters.*needs 2,560"), ("ab\ncdé" + TEXT, r"'é' \(U\+00E9\) at line 2, column 3")],
    ids=["short", "foreign"],
)
def test_a_bad_text_is_refused_and_leaves_no_folder(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "model", text.encode())
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("out", [".", "text.txt", "text.txt/model"])
def test_nothing_of_the_users_is_replaced(tmp_path, out):
    with pytest.raises(InputError, match="--out"):
        train(tmp_path, out, None, "--steps", 10**9)
    assert contents(tmp_path) == {"text.txt": TEXT.encode()}


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folder, "save", full_disk)
    with pytest.raises(InputError, match="No space left"):
        save_model(tmp_path / "model", Network(SMALL), "text")
    assert contents(tmp_path) == {}


def test_a_folder_of_format_1_still_opens():
    """Never regenerate this folder: it stands for the models that users have. The loss is what training reported."""
    model = load_model(str(FORMAT_1), device="cpu", threads=1)
    sequences = torch.tensor(model.tokenizer.encode((FORMAT_1 / "held-out.txt").read_text())[:256]).view(2, 128)
    found = [logprobs(model, tokens.tolist(), "full").gather(1, tokens[1:, None]) for tokens in sequences]
    assert -torch.cat(found).mean().item() == pytest.approx(0.826695, abs=1e-4)


def test_a_later_format_is_refused(tmp_path):
    config = shutil.copytree(FORMAT_1, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(ModelError, match="upgrade kvkeep"):
        load_model(str(config.parent))
