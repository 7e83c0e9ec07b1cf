"""A hash of the kernels' source files.

Numba's disk cache notices changes only to the file that defines a function, but its key includes the values in the
function's closure. A function that captures this hash is therefore compiled again when any kernel changes.
"""

import hashlib
from pathlib import Path

FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.parent / "formats.py"]
SOURCES_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in FILES)).hexdigest()
