import openai
import pytest

from tiny import tiny_chat


@pytest.fixture(scope="module")
def model():
    return tiny_chat(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def sdk(server):
    """A client that checks every reply and event against the package's types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client
