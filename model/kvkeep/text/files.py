"""Reads and checks a text file that a user supplies."""

from pathlib import Path

from kvkeep.errors import InputError

MOST_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """Read a UTF-8 file, dropping any BOM and converting every line ending to a line feed."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "text") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20} MiB; give a part of it", "text")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        found = f"byte 0x{error.object[error.start]:02X} on line {line}"
        raise InputError(f"{path} is not UTF-8 ({found}); save it as UTF-8", "text") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path} has a zero byte on line {line}, as UTF-16 would; save it as UTF-8", "text")
    if not text.strip():
        raise InputError(f"{path} is empty; give a file with some text", "text")
    return text
