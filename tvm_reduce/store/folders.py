"""The store's folders, which are private to the user."""

import errno
import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

VARIABLE = "TVM_REDUCE_CACHE"


def root() -> Path:
    chosen = os.environ.get(VARIABLE) or platformdirs.user_cache_path("tvm_reduce")
    return Path(chosen).expanduser().absolute()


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


def _is_own_group(group: int) -> bool:
    """Whether it is this user's alone. Systems that give out such groups set umask 002."""
    try:
        user, entry = pwd.getpwuid(os.geteuid()), grp.getgrgid(group)
    except KeyError:
        return False
    return group == user.pw_gid and {entry.gr_name, *entry.gr_mem} == {user.pw_name}


def _refuse_if_shared(folder: Path) -> None:
    """Whoever can write to a folder of the store can run code as this user."""
    status = folder.stat()
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(errno.EACCES, f"{folder} belongs to another user")
    if status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    ):
        raise PermissionError(
            errno.EACCES, f"other users can write to {folder}; if it is yours, `chmod go-w` it"
        )


def trusted(name: str) -> Path:
    """A folder of the store that is safe to read from. It need not exist."""
    folder = root() / name
    with writing():
        for existing in filter(os.path.exists, (folder.parent, folder)):
            _refuse_if_shared(existing)
    return folder


def private(name: str) -> Path:
    """A folder of the store, made if it is missing."""
    folder = root() / name
    with writing():
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
            _refuse_if_shared(each)
    return folder
