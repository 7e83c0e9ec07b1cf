"""`kvkeep train`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kvkeep_server.options import Threads
from kvkeep_server.progress import progress_bar


def train(
    text: Annotated[Path, typer.Argument(metavar="TEXT", help="A file of printable ASCII.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")] = Path("char-model"),
    steps: Annotated[int, typer.Option(min=1, help="Each trains on 8 sequences of 128 characters.")] = 5000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the first weights and the batches.")] = 0,
    threads: Threads = None,
) -> None:
    """Train the small character model on a text, holding out its last tenth."""
    import torch

    from kvkeep.evaluation.train.fit import fit, held_out_loss, split
    from kvkeep.evaluation.train.folder import check_free, save_model
    from kvkeep.evaluation.train.network import Sizes
    from kvkeep.text.files import read_text

    corpus = split(read_text(text), str(text), Sizes())
    check_free(out)
    torch.set_num_threads(threads or min(torch.get_num_threads(), 16))
    with progress_bar("training", steps) as advance:
        network = fit(corpus, Sizes(), steps, seed, lambda loss: advance(1, f"loss {loss:.3f}"))
    save_model(out, network, corpus.held_out)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    print(f"{parameters:,} parameters, held-out loss {held_out_loss(network, corpus):.4f}, saved in {out}")
    print(f"Next: kvkeep study --model {shlex.quote(str(out))}, or kvkeep serve --model {shlex.quote(str(out))}")
