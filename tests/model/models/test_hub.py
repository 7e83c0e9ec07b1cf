"""Downloading, from a hub of the test's own on loopback. Like some mirrors, it lists only if it is told to."""

import functools
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from kvkeep.errors import ModelError
from kvkeep.models.gguf.shards import shards
from kvkeep.models.hub import find_gguf
from kvkeep.models.load import load_model
from tiny import make_checkpoint

COMMIT = "c0" * 20
FAULTS = {}  # for a file's name: the status and error code of its next answers
LISTING = []  # the files that the hub lists. While it is empty, a listing is a 404.


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder that it serves as org/model, and the files asked for."""
    folder, asked = tmp_path / "published", []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            if self.path.startswith("/api/models/org/model/tree/main"):
                found = bool(LISTING)
                data = json.dumps([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in LISTING]).encode()
            else:
                asked.append(name)
                found = repository == "/org/model" and revision in ("main", COMMIT) and (folder / name).is_file()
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
        for name in ("hf_hub_download", "snapshot_download"):
            monkeypatch.setattr(huggingface_hub, name, functools.partial(getattr(huggingface_hub, name), **here))
        api = huggingface_hub.HfApi(endpoint=here["endpoint"], token=False)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        yield folder, asked
        LISTING.clear()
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


def publish(folder, names):
    """Serve and list files that each hold their own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    LISTING[:] = names


SPLIT = ["Q8_0/M.q8_0-00001-of-00002.gguf", "Q8_0/M.q8_0-00002-of-00002.gguf"]
SIDE_FILES = ["M-Q4_K_M.imatrix.gguf", "dflash-M-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "mtp-Q4_K_M.gguf"]
PUBLISHED = [
    *reversed(SPLIT),
    *SIDE_FILES,
    *("M-BF16.gguf", "M-F16.gguf", "M-IQ4_K_M.gguf", "M-Q4_K_M_XL.gguf", "Long-Name-Q4_K_M-imat.gguf"),
    *("M-UD-Q4_K_XL.gguf", "m_q4_0.gguf", "Q6_K/model.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/model:q4_k_m", ["Long-Name-Q4_K_M-imat.gguf"]),
        ("org/model:F16", ["M-F16.gguf"]),
        ("org/model:UD-Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("org/model:Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("org/model:Q4_0", ["m_q4_0.gguf"]),
        ("org/model:Q8_0", SPLIT),
        (f"org/model:{SPLIT[0]}", SPLIT),
        ("org/model:M.q8_0-00002-of-00002.gguf", SPLIT),
        ("org/model:model.gguf", ["Q6_K/model.gguf"]),
        ("hf.co/org/model:F16", ["M-F16.gguf"]),
        ("https://huggingface.co/org/model:M-F16.gguf", ["M-F16.gguf"]),
        ("hf.co/org/model", ["Long-Name-Q4_K_M-imat.gguf"]),
        ("hf.co/org/model:latest", ["Long-Name-Q4_K_M-imat.gguf"]),
        ("org/model:", ["Long-Name-Q4_K_M-imat.gguf"]),
    ],
)
def test_a_gguf_name_downloads_one_model_with_all_its_parts(name, files, hub):
    folder, asked = hub
    publish(folder, PUBLISHED)
    assert [part.read_text() for part in shards(find_gguf(name))] == files
    assert set(asked) == set(files)


def test_without_a_type_or_q4_k_m_the_choice_is_q8_0_and_then_the_first_model(hub):
    publish(hub[0], ["M-F16.gguf", *SPLIT])
    assert find_gguf("hf.co/org/model").read_text() == SPLIT[0]
    publish(hub[0], [*SIDE_FILES, "M-F16.gguf", "M-Q2_K.gguf"])
    assert find_gguf("hf.co/org/model").read_text() == "M-F16.gguf"


def test_a_type_that_the_repository_lacks_is_answered_with_its_models(hub):
    publish(hub[0], [*SIDE_FILES, "M-F16.gguf", *SPLIT])
    with pytest.raises(ModelError, match=f"no GGUF file for Q4_K_M; it has M-F16.gguf, {SPLIT[0]}$"):
        find_gguf("org/model:Q4_K_M")
    publish(hub[0], ["config.json"])
    with pytest.raises(ModelError, match="for its safetensors weights, name it as org/model"):
        find_gguf("hf.co/org/model")
    assert hub[1] == []


def test_without_a_listing_a_gguf_file_is_found_by_its_name_or_in_the_cache(hub):
    publish(hub[0], SPLIT)
    LISTING.clear()
    with pytest.raises(ModelError, match=r"did not list the files of org/model .*give the file's whole name"):
        find_gguf("org/model:Q8_0")
    first = find_gguf(f"org/model:{SPLIT[1]}")
    assert [part.read_text() for part in shards(first)] == SPLIT
    assert find_gguf("org/model:Q8_0") == first


def test_a_local_path_is_never_looked_up_on_the_hub(hub, monkeypatch):
    publish(hub[0], ["org/model:Q8_0"])
    monkeypatch.chdir(hub[0])
    assert find_gguf("org/model:Q8_0") == Path("org/model:Q8_0")
    assert find_gguf("org/absent.gguf") == Path("org/absent.gguf")
    assert find_gguf("org") is None and find_gguf("org/model") is None and hub[1] == []
