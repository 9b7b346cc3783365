"""Checksums of an engine's files. They find damage and edits, not forgery."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_WINDOW_BYTES = 1 << 18  # A window is hashed while it is still in the processor's cache.
_FORMAT_1_BLOCK_BYTES = 1 << 16
_SAMPLES, _SAMPLE_BYTES = 64, 256


def checksum(path: Path) -> str:
    """Return the file's 128-bit XXH3, as `xxhsum -H2` prints it."""
    with path.open("rb") as file:
        return checksum_of_bytes(iter(lambda: file.read(_WINDOW_BYTES), b""))


def checksum_of_bytes(pieces: Iterable[bytes | memoryview]) -> str:
    """Return the checksum of a file that holds `pieces`. Other threads run while one is hashed."""
    import xxhash

    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def sampled_checksum(path: Path) -> str:
    """Return the checksum of a few small pieces of a file. It tells one model's weights from another's, at no cost."""
    size = path.stat().st_size
    pieces = []
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            pieces.append(file.read(_SAMPLE_BYTES))
    return checksum_of_bytes(pieces)


def format_1_checksum(path: Path) -> str:
    """Return the SHA-256 of the sum of each 64 KiB block's 64-bit words, and then of the bytes that are left."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while len(block := file.read(_FORMAT_1_BLOCK_BYTES)) == _FORMAT_1_BLOCK_BYTES:
            total = int(np.frombuffer(block, "<u8").sum())
            digest.update(total.to_bytes(8, "little"))
    digest.update(block)
    return digest.hexdigest()
