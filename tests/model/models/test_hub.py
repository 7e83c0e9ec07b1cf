"""Downloading, from a hub of the test's own on loopback. Like some mirrors, it serves files and lists nothing."""

import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from kvkeep.errors import ModelError
from kvkeep.models.hub import find_gguf
from kvkeep.models.load import load_model
from tiny import make_checkpoint

COMMIT = "c0" * 20
FAULTS = {}  # for a file's name: the status and error code of its next answers


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder that it serves as org/model, and the files asked for."""
    folder, asked = tmp_path / "published", []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            place, _, name = self.path.rpartition("/")
            asked.append(name)
            found = place in ("/org/model/resolve/main", f"/org/model/resolve/{COMMIT}") and (folder / name).exists()
            data = (folder / name).read_bytes() if found else b""
            status, code = FAULTS[name].pop() if FAULTS.get(name) else (200 if found else 404, "")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **here)
        )
        yield folder, asked
        server.shutdown()


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_a_model_is_downloaded_once(hub, shard_size):
    folder, asked = hub
    make_checkpoint(folder, shard_size=shard_size)
    model = load_model("org/model", device="cpu")
    assert model.fingerprint == load_model(str(folder), device="cpu").fingerprint
    assert {path.name for path in model.folder.iterdir()} == {path.name for path in folder.iterdir()}
    asked.clear()
    load_model("org/model", device="cpu")
    assert asked == ["config.json"]


def test_what_cannot_be_served_is_refused_before_any_weights_come(hub):
    folder, asked = hub
    config = Path(make_checkpoint(folder), "config.json")
    config.write_text(config.read_text().replace('"llama"', '"t5"'))
    with pytest.raises(ModelError, match="'t5' is not supported"):
        load_model("org/model")
    with pytest.raises(ModelError, match=r"did not give config\.json \(.*404.*\); check the name"):
        load_model("org/other")
    assert set(asked) == {"config.json"}


def test_a_model_without_safetensors_is_refused(hub):
    Path(make_checkpoint(hub[0]), "model.safetensors").unlink()
    with pytest.raises(ModelError, match="only safetensors weights"):
        load_model("org/model")


def test_only_a_404_means_that_a_file_is_absent(hub, caplog):
    folder = hub[0]
    Path(make_checkpoint(folder), "tokenizer_config.json").write_text("{}")
    FAULTS["tokenizer_config.json"] = [(403, "")]
    with pytest.raises(ModelError, match=r"did not give tokenizer_config\.json"):
        load_model("org/model")
    fetched = load_model("org/model", device="cpu").folder / "tokenizer_config.json"
    fetched.resolve().unlink()  # as in a cache that another program has partly filled
    fetched.unlink()
    FAULTS["tokenizer_config.json"] = [(403, "")]
    load_model("org/model", device="cpu")
    assert "going on without tokenizer_config.json" in caplog.text and not fetched.exists()
    load_model("org/model", device="cpu")
    assert fetched.exists()


def test_a_gated_model_names_its_licence_and_the_token(hub):
    FAULTS["config.json"] = [(401, "GatedRepo")]
    with pytest.raises(ModelError, match=r"accept its licence.*HF_TOKEN"):
        load_model("org/model")


def test_a_gguf_file_is_chosen_by_its_type(tmp_path, monkeypatch):
    names = [
        "M-Q4_K_M.gguf",
        "M-IQ4_K_M.gguf",
        "M-Q4_K_M_XL.gguf",
        "mmproj-Q4_K_M.gguf",
        "Q8_0/M.q8_0-00001-of-00002.gguf",
    ]

    def download(repository, **patterns):
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert [find_gguf("org/model:q4_k_m")] == list(tmp_path.iterdir()) == [tmp_path / names[0]]
    assert find_gguf("org/model:Q8_0") == tmp_path / names[-1]
    with pytest.raises(ModelError, match="no GGUF file of the type Q2_K"):
        find_gguf("org/model:Q2_K")
