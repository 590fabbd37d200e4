"""Files that are either whole or absent."""

import hashlib
import os
import secrets
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def write_whole(path: Path, content: bytes) -> None:
    path = path.resolve()
    partial = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sealed(library: bytes) -> bytes:
    """With its own checksum at the end, where the dynamic loader does not look."""
    return library + hashlib.sha256(library).digest()


def is_intact(path: Path) -> bool:
    """Loading a truncated library would end the process with SIGBUS."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return content == sealed(content[:-_SEAL_BYTES])
