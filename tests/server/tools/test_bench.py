"""`kvkeep bench`: its arithmetic and its plumbing. Nothing here judges a speed."""

import json
import socket
import sys

import pytest
import torch

from commands import kvkeep
from gguf_files import write_gguf
from kvkeep.errors import InputError, KvkeepError
from kvkeep.models.gguf import opening
from kvkeep_server.tools.bench import results
from kvkeep_server.tools.bench.streams import Stream, total_rate
from kvkeep_server.tools.bench.suite import Row
from tiny import checkpoint, random_tokens, tiny

pytestmark = pytest.mark.slow


def test_trials_are_interleaved_and_set_against_the_best_rival(monkeypatch):
    monkeypatch.setattr(results, "SETTLE_SECONDS", 0)
    order = []

    def trial(name, *values):
        left = iter(values)
        return lambda: order.append(name) or next(left)

    ours, rivals = trial("o", 90, 120, 100), {"slow": trial("s", 10, 99, 20), "fast": trial("f", 50, 40, 60)}
    rows = [Row("speed", ours, rivals, weight_bytes=10**8), Row("wait", ours, rivals, "ms", lower_is_better=True)]
    found = results.measure(rows, {"gb_per_second": trial("m", 18, 20, 19)}, 3, lambda: None)
    speed, wait = found["rows"]
    assert "".join(order) == "mosf" + "fsom" + "mosf"
    assert speed["kvkeep"] == {"median": 100, "min": 90, "max": 120}
    assert (speed["against"], speed["ratio"], speed["share_of_limit"]) == ("fast", 2, {"memory": 0.5})
    assert (wait["against"], wait["ratio"]) == ("slow", 5)


def test_a_rival_is_dropped_only_while_it_is_far_behind(monkeypatch):
    monkeypatch.setattr(results, "SETTLE_SECONDS", 0)
    order = []
    ours, *rivals = (lambda rate=rate: order.append(rate) or rate for rate in (1, 50, 80, 100))
    results.measure([Row("speed", ours, dict(zip("abc", rivals, strict=True)))], {}, 2, lambda: None)
    assert order == [1, 50, 80, 100, 100, 80, 1]


def test_streams_are_timed_only_from_when_the_last_one_began():
    # A step takes a tenth of a second until the second stream begins, and then half of one.
    first, second = [0, 0.1, 0.2, 1, 1.5, 2, 2.5], [1, 1.5, 2, 2.5]
    assert total_rate([first, second]) == 4
    assert total_rate([first[:3], second]) == 2  # a stream that had ended by then adds nothing
    assert total_rate([first[:5], second]) == pytest.approx(4 / 1.5)


@pytest.mark.long
def test_the_command_measures_beside_transformers(tmp_path):
    folder = checkpoint(dtype=torch.bfloat16, max_position_embeddings=8192)
    measures = [f"--only={name}" for name in ("stream", "batch", "prompt", "http", "gaps", "memory", "quality")]
    printed = kvkeep("bench", "--model", folder, "--peer=transformers", "--rounds=1", "--out", tmp_path, *measures)
    found = json.loads((tmp_path / "bench.json").read_text())
    rows = {row["measure"]: row for row in found["rows"]}
    assert rows["16 streams, in total, lossless weights"]["against"] == "transformers" and "GB/s" in printed
    assert all(row["kvkeep"]["median"] > 0 for row in found["rows"])
    assert rows["KL, lossless weights"]["kvkeep"]["median"] < rows["KL, int8 weights"]["kvkeep"]["median"] < 0.01
    # 256 entries: 2 layers and 2 heads of 16-byte keys and values, and 3 integers.
    sessions = rows["idle sessions a GiB, sink at 256 entries, int8 K/V"]["kvkeep"]["median"]
    assert sessions == pytest.approx(2**30 / (256 * (128 + 24)))
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_peer_is_named_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.delitem(sys.modules, "kvkeep_server.tools.bench.llama_peer", raising=False)
    with pytest.raises(InputError, match=r"llama.cpp needs the package llama_cpp: pip install '\.\[bench\]'"):
        kvkeep("bench", "--model", checkpoint(), "--out", tmp_path)


def test_llama_cpp_gets_the_same_model(tmp_path):
    pytest.importorskip("llama_cpp", reason="the extra `bench` is not installed")
    from kvkeep_server.tools.bench import llama_peer
    from kvkeep_server.tools.bench.own import Own

    model, tokens = tiny(hidden_size=64, intermediate_size=96), random_tokens(40)
    peer = llama_peer.contestants(model, None, 1, tmp_path)["llama.cpp F16"]
    assert peer.logits(tokens) == pytest.approx(Own(model).logits(tokens), abs=0.05)


def test_a_long_context_is_measured_beside_llama_cpp(tmp_path):
    pytest.importorskip("llama_cpp", reason="the extra `bench` is not installed")
    folder = checkpoint(hidden_size=64, intermediate_size=96, max_position_embeddings=560)
    kvkeep("bench", "--model", folder, "--peer=llama.cpp", "--only=long", "--rounds=2", "--out", tmp_path)
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["measure"] for row in rows] == ["reading 496 tokens", "one stream, with all 496 kept"]
    assert all(row["ratio"] > 0 and "llama.cpp F16, flash" in row["rivals"] for row in rows)


def test_a_refused_request_is_an_error_and_not_a_speed():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stream = Stream(listener.getsockname()[1], {"prompt": [1]})
        with stream.socket, listener.accept()[0] as connection:
            for part in (b"HTTP/1.1 200 OK\r\n\r\n9\r\nda", b"ta: {}\n\n", b"data: {}\n\ndata: {}\n\n"):
                connection.sendall(part)
                stream.receive()
            assert len(stream.times) == 3
            connection.sendall(b'event: error\ndata: {"error": "no room"}\n\n')
            with pytest.raises(KvkeepError, match="no room"):
                stream.receive()


def test_a_gguf_file_is_measured_as_it_is_and_against_its_original(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path)
    folder = checkpoint(hidden_size=64, intermediate_size=96, max_position_embeddings=4096)
    file = write_gguf(folder, tmp_path / "model.gguf", lambda name: "Q8_0")
    measures = [f"--only={name}" for name in ("stream", "sampling", "peak", "speculation", "quality")]
    kvkeep("bench", "--model", file, "--original", folder, "--peer=none", "--rounds=1", "--out", tmp_path, *measures)
    rows = {row["measure"]: row for row in json.loads((tmp_path / "bench.json").read_text())["rows"]}
    assert rows["speculation, free prose"]["against"] == "without it" and "one stream, lossless weights" not in rows
    assert rows["one stream, temperature 0.8, top_p 0.95"]["against"] == "greedy"
    assert sys.platform != "linux" or rows["peak memory at the start"]["ratio"] > 1
    assert 0 < rows["KL from the original"]["kvkeep"]["median"] < 0.01
