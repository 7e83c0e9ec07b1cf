"""Downloading, from a hub of the test's own on loopback. Like some mirrors, it serves files and lists nothing."""

import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from kvkeep.errors import ModelError
from kvkeep.models.load import load_model
from tiny import make_checkpoint

COMMIT = "c0" * 20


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
            self.send_response(200 if found else 404)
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
