"""The store's folders, which are private to the user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

VARIABLE = "TVM_REDUCE_CACHE"


def root() -> Path:
    chosen = os.environ.get(VARIABLE)
    return (
        Path(chosen).expanduser().absolute()
        if chosen
        else platformdirs.user_cache_path("tvm_reduce")
    )


@contextmanager
def writing() -> Iterator[None]:
    """Tell the user which setting to change if the store cannot be written."""
    try:
        yield
    except OSError as error:
        cause = f"cannot use the store at {root()} ({error.strerror or error})"
        raise OSError(
            error.errno, f"{cause}; set {VARIABLE} to a writable folder of your own"
        ) from error


def private(name: str) -> Path:
    """A folder of the store. Whoever can write to it can run code as this user."""
    folder = root() / name
    with writing():
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(13, f"other users can write to {folder}")
    return folder
