"""Where each library is: in the bundle, in the store, or about to be built into the store."""

import hashlib
import os
import threading
from functools import cache
from pathlib import Path

from ..cpu import Cpu
from ..kernel import Decisions, Kernel, library_name
from . import folders, worker
from .files import is_intact
from .settings import Settings

LAUNCHER = "launcher.so"
_PACKAGE = Path(__file__).parents[1]

loading = threading.RLock()
# A child gets the lock as it was, but not the thread that held it.
os.register_at_fork(after_in_child=loading._at_fork_reinit)  # type: ignore[attr-defined]


@cache
def _compiler_digest() -> bytes:
    sources = [
        *_PACKAGE.glob("compiler/*.py"),
        *_PACKAGE.glob("schedules/*.py"),
        _PACKAGE / "runtime/launch.c",
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).digest()


def library_folder(cpu: Cpu) -> Path:
    """One per compiler and instruction set, since machines may share a home folder."""
    digest = hashlib.sha256(_compiler_digest() + " ".join(sorted(cpu.flags)).encode()).hexdigest()
    return folders.private(f"libraries-{cpu.name}-{digest[:12]}")


def _find(name: str, settings: Settings, kernel: Kernel | None, decisions: Decisions) -> Path:
    if settings.bundle and (path := settings.bundle.library(name)):
        return path
    path = library_folder(settings.cpu) / name
    if not is_intact(path):
        worker.build(path, kernel, decisions, settings.cpu)
    return path


def kernel_path(kernel: Kernel, decisions: Decisions, settings: Settings) -> Path:
    return _find(library_name(kernel, decisions), settings, kernel, decisions)


def launcher_path(settings: Settings) -> Path:
    return _find(LAUNCHER, settings, None, {})
