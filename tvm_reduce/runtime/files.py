"""Files that are either whole or absent."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SEAL_BYTES = hashlib.sha256().digest_size


@contextmanager
def _partial(beside: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file under a passing name."""
    path = beside.with_name(f".partial-{os.urandom(8).hex()}")
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield path, file
    finally:
        path.unlink(missing_ok=True)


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
    with _partial(path, 0o600 if replacing else 0o666) as (partial, file):
        if replacing:
            _copy_access(path, partial)
        file.write(content)
        file.close()
        os.replace(partial, path)


def add_library(path: Path, library: bytes) -> None:
    """An intact library stays: on NFS, replacing it would end its users with SIGBUS."""
    with _partial(path, 0o644) as (partial, file):
        file.write(_sealed(library))
        file.close()
        try:
            os.link(partial, path)
        except FileExistsError:
            with open(path.with_name(".lock"), "ab") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX)  # Of several that found it damaged, one mends it.
                if not is_intact(path):
                    os.replace(partial, path)


def _sealed(library: bytes) -> bytes:
    """With its own checksum at the end, where the dynamic loader does not look."""
    return library + hashlib.sha256(library).digest()


def is_intact(path: Path) -> bool:
    """Loading a truncated library would end the process with SIGBUS."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return content == _sealed(content[:-_SEAL_BYTES])
