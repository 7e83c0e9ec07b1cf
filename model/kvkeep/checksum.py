"""The checksum at the end of a session file, and of each part of a snapshot or an index."""

import zlib


def sealed(*pieces: bytes | memoryview) -> bytes:
    """Join the pieces, and add their CRC-32."""
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return b"".join([*pieces, checksum.to_bytes(4, "little")])


def is_intact(data: bytes) -> bool:
    body = memoryview(data)[:-4]
    return bool(body) and zlib.crc32(body).to_bytes(4, "little") == data[-4:]
