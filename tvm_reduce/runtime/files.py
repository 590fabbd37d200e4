"""Files that are either whole or absent."""

import hashlib
import os
import tempfile
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def write_whole(path: Path, content: bytes, mode: int = 0o600) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".partial-", delete=False) as file:
        try:
            file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.replace(file.name, path)
        except BaseException:
            Path(file.name).unlink(missing_ok=True)
            raise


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
