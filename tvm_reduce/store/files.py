"""Files that are either whole or absent."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def _copy_access(old: Path, new: Path) -> None:
    import shutil

    status = old.stat()
    # Under another group the same permissions would let others in, so then `new` stays private.
    with suppress(OSError):
        os.chown(new, -1 if os.geteuid() else status.st_uid, status.st_gid)
        shutil.copystat(old, new)


def write_whole(path: Path, content: bytes) -> None:
    """A file that is replaced keeps its permissions, and they hold from the first byte."""
    path = path.resolve()
    replacing = path.exists()
    partial = path.with_name(f".partial-{os.urandom(8).hex()}")
    try:
        partial.touch(0o600 if replacing else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            if replacing:
                _copy_access(path, partial)
            file.write(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def add_library(path: Path, library: bytes) -> None:
    """An intact library stays: on NFS, replacing it would end its users with SIGBUS."""
    from filelock import FileLock

    with FileLock(path.with_name(".lock")):
        if not is_intact(path):
            write_whole(path, _sealed(library))


def _sealed(library: bytes) -> bytes:
    """With its own checksum at the end, where the dynamic loader does not look."""
    return library + hashlib.sha256(library).digest()


def unsealed(content: bytes) -> bytes:
    return content[:-_SEAL_BYTES]


def is_intact(path: Path) -> bool:
    """Loading a truncated library would end the process with SIGBUS."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return content == _sealed(unsealed(content))
