import functools
import json
import tempfile
from pathlib import Path

import openai
import pytest

from kvkeep.models.load import load_model
from serving import serve
from tiny import CHATML, make_checkpoint


@pytest.fixture(scope="session")
def chat_model():
    """Makes a tiny model that has a chat template."""
    with tempfile.TemporaryDirectory() as root:

        @functools.cache
        def make(family="llama"):
            folder = make_checkpoint(tempfile.mkdtemp(dir=root), family)
            Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
            return load_model(folder, device="cpu", threads=1)

        yield make


@pytest.fixture(scope="session")
def model(chat_model):
    return chat_model()


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
