"""A hash of the kernels' source files, and of what they take from the host beside its instructions.

Numba's disk cache notices changes only to the file that defines a function, but its key includes the values in the
function's closure. A function that captures this hash is therefore compiled again when any kernel changes.
"""

import hashlib
from pathlib import Path

from kvkeep.backends.cpu.target import L1_BYTES, READS_ONE_STREAM

FOLDER = Path(__file__).parent
FILES = [*sorted(FOLDER.glob("*.py")), *(FOLDER.parent / f"{name}.py" for name in ("codebook", "formats", "layers"))]
HOST = f"{L1_BYTES} {READS_ONE_STREAM}".encode()
SOURCES_HASH = hashlib.sha256(HOST + b"".join(path.read_bytes() for path in FILES)).hexdigest()
