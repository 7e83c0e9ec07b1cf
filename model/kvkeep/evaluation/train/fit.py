"""The training loop, and the split of a text into training and held-out parts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvkeep.errors import InputError
from kvkeep.evaluation.train.network import ALPHABET, Network, Sizes
from kvkeep.text.tokenizer import check_alphabet

BATCH = 8
LEARNING_RATE = 3e-4
FEWEST_HELD_OUT = 2  # sequences: a study's confidence intervals need two
MOST_SCORED = 256  # held-out sequences, for the loss that training reports


@dataclass(frozen=True)
class Corpus:
    training: str
    held_out: str


def split(text: str, source: str, sizes: Sizes) -> Corpus:
    """Check that the text can be trained on, and hold out its last tenth."""
    check_alphabet(text, frozenset(ALPHABET), source)
    if len(text) < (fewest := 10 * FEWEST_HELD_OUT * sizes.context):
        raise InputError(
            f"{source} has {len(text):,} characters, and training needs {fewest:,}, so that the held-out tenth "
            f"fills {FEWEST_HELD_OUT} sequences; give a longer text",
            "text",
        )
    cut = len(text) - len(text) // 10
    return Corpus(text[:cut], text[cut:])


def fit(corpus: Corpus, sizes: Sizes, steps: int, seed: int, on_step: Callable[[float], None]) -> Network:
    """Train a new network. `on_step` is called with each batch's loss."""
    tokens, span = _encode(corpus.training), torch.arange(sizes.context + 1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(sizes)
        optimiser = torch.optim.AdamW(network.parameters(), lr=LEARNING_RATE, fused=True)
        for _ in range(steps):
            starts = torch.randint(len(tokens) - sizes.context, (BATCH, 1))
            loss = network.losses(tokens[starts + span].long()).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            on_step(loss.item())
    return network


@torch.no_grad()
def held_out_loss(network: Network, corpus: Corpus) -> float:
    context = network.sizes.context
    sequences = _encode(corpus.held_out[: MOST_SCORED * context]).unfold(0, context, context)
    return network.losses(sequences.long()).mean().item()


def _encode(text: str) -> Tensor:
    table = bytes.maketrans(ALPHABET.encode(), bytes(range(len(ALPHABET))))
    return torch.frombuffer(bytearray(text.encode().translate(table)), dtype=torch.uint8)
