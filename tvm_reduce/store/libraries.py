"""Where each library is: in the bundle, in the store, or about to be built into the store."""

from pathlib import Path

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from . import folders
from .files import is_intact
from .names import compiler_digest, digest, library_name
from .settings import Settings


def library_folder(cpu: Cpu) -> Path:
    """One per compiler and instruction set, since machines may share a home folder."""
    return folders.private(f"libraries-{cpu.name}-{digest(compiler_digest(), sorted(cpu.flags))}")


def library_path(kernel: Kernel | Copy, decisions: Decisions, settings: Settings) -> Path:
    name = library_name(kernel, decisions)
    if settings.bundle and (path := settings.bundle.library(name)):
        return path
    path = library_folder(settings.cpu) / name
    if not is_intact(path):
        from . import worker  # Only a process that builds should pay for its imports.

        worker.build(path, kernel, decisions, settings.cpu)
    return path
