"""The names of a split GGUF file's parts."""

import re
from pathlib import Path

SHARD = re.compile(r"-([0-9]{5})-of-((?!00000)[0-9]{5})\.gguf$")


def shards(path: Path) -> list[Path]:
    """Return all parts of the model that `path` is one part of. A file that is not split is its only part."""
    if not (found := SHARD.search(path.name)):
        return [path]
    return [path.with_name(SHARD.sub(f"-{at:05}-of-{found[2]}.gguf", path.name)) for at in range(1, int(found[2]) + 1)]
