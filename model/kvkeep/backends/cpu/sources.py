"""A hash of the kernels' source files.

Numba's disk cache notices changes only to the file that defines a function, but its key includes the values in the
function's closure. A function that captures this hash is therefore compiled again when any kernel changes.
"""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent
FILES = [*sorted(FOLDER.glob("*.py")), FOLDER.parent / "formats.py", FOLDER.parent / "layers.py"]
SOURCES_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in FILES)).hexdigest()
