import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """The oracles' tensors are tiny, and on a busy machine torch's threads spend their time waiting for each other."""
    torch.set_num_threads(1)
