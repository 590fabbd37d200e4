"""The checksum of an exported library, which the library can test itself in a few milliseconds.

The file's 64-bit words and its length in bytes add up to 0. The last word makes that so, where the
dynamic loader does not look.
"""

import os
from pathlib import Path

import numpy as np

_CHUNK_BYTES = 1 << 18


def _total(content: bytes) -> int:
    return int(np.frombuffer(content, "<u8").sum()) + len(content)


def sealed(library: bytes) -> bytes:
    padded = library + bytes(-len(library) % 8)
    return padded + (-(_total(padded) + 8) % 2**64).to_bytes(8, "little")


def is_sealed(path: Path) -> bool:
    if not path.is_file() or (size := path.stat().st_size) % 8 or not size:
        return False
    with path.open("rb", buffering=0) as file:
        return not sum(map(_total, iter(lambda: file.read(_CHUNK_BYTES), b""))) % 2**64


def seal_of(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return int.from_bytes(file.read(), "little")
