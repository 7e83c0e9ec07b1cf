import openai
import pytest

from serving import serve
from tiny import tiny_chat


@pytest.fixture(scope="session")
def model():
    return tiny_chat(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    """It checks every reply and event against the package's types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client
