"""The int8 layers on which recall's embedding model runs."""

import pytest
import torch
from torch import nn

from kvkeep.recall.embedding_model import EmbeddingModel
from kvkeep.recall.int8_layers import with_int8_layers
from kvkeep.recall.sentence_encoder import SentenceEncoder
from tiny import embedding_checkpoint


@pytest.mark.parametrize(("inputs", "outputs", "has_bias"), [(5, 3, True), (96, 200, True), (70, 64, False)])
def test_a_layer_agrees_with_torchs_and_a_row_does_not_depend_on_the_others(inputs, outputs, has_bias):
    torch.manual_seed(0)
    floats, x = nn.Sequential(nn.Linear(inputs, outputs, has_bias)), torch.randn(2, 53, inputs)
    integers = with_int8_layers(floats)
    assert type(floats[0]) is nn.Linear and type(integers[0]) is not nn.Linear
    assert torch.allclose(integers(x), floats(x), atol=0.03)
    assert torch.equal(integers(x)[1, 50], integers(x[1, 50]))


def test_a_vector_is_the_same_alone_and_in_any_batch():
    encoder = SentenceEncoder(EmbeddingModel(embedding_checkpoint()), is_int8=True)
    texts = [encoder.tokenize(f"Note {at * 7} is short.", 99) for at in range(60)]
    assert [each.tobytes() for each in encoder.embed(texts)] == [encoder.embed([each])[0].tobytes() for each in texts]
