import openai
import pytest

from serving import serve
from tiny import tiny_chat


@pytest.fixture(scope="session")
def chat_model():
    """Makes a tiny model that has a chat template."""
    return tiny_chat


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
