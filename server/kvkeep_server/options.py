"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

ModelName = Annotated[
    str, typer.Option("--model", metavar="NAME|PATH", help="A hub name, a folder, a GGUF file or OWNER/REPO:Q4_K_M.")
]
Weights = Annotated[Literal["auto", "int8", "int4"], typer.Option(help="auto keeps the stored width.")]
Kv = Annotated[Literal["auto", "int8", "int4"], typer.Option(help="auto is float16 for a 16-bit model, else float32.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto takes CUDA if there is one.")]
Threads = Annotated[int | None, typer.Option(min=1, max=256, help="Default: the physical cores, 16 at most.")]
Shares = Annotated[
    Path | None, typer.Option(metavar="FILE", help="From kvkeep calibrate. Default: the model's, or else an estimate.")
]
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="MODULE|FILE", help="Load more policies. May be repeated.")
]
