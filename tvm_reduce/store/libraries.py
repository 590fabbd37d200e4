"""Where each library is: in the store, or about to be built into it."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from ..cpu import Cpu, compiler_for, host
from ..kernel import Copy, Decisions, Kernel
from . import bundle, folders
from .files import is_intact
from .names import TVM_VERSION, compiler_digest, digest, library_name
from .settings import Settings


def library_folder(cpu: Cpu) -> Path:
    """One per compiler and instruction set, since machines may share a home folder."""
    return folders.private(f"libraries-{cpu.name}-{digest(compiler_digest(), sorted(cpu.flags))}")


class CannotBuild(RuntimeError):
    """A kernel is missing, and so is a tool that would build it."""


def require_compiler(cpu: Cpu) -> None:
    architecture = cpu.architecture
    if not shutil.which(command := compiler_for(architecture)[0]):
        is_native = architecture is host().architecture
        package = "gcc" if is_native else f"gcc-{architecture.triple.replace('_', '-')}"
        raise CannotBuild(
            f"building a kernel needs a C compiler named {command} on PATH, or another in $CC: "
            f"install {package} (`apt install {package}` or `dnf install {package}`), "
            "or a bundle or wheel that has this kernel"
        )
    if not find_spec("tvm"):
        raise CannotBuild(
            f"building a kernel needs TVM: `pip install apache-tvm=={TVM_VERSION}`, "
            "or install a bundle or wheel that has this kernel"
        )


def library_path(kernel: Kernel | Copy, decisions: Decisions, settings: Settings) -> Path:
    try:
        path = library_folder(settings.cpu) / library_name(kernel, decisions)
        if not is_intact(path):
            require_compiler(settings.cpu)
            from . import worker  # Only a process that builds should pay for its imports.

            worker.build(path, kernel, decisions, settings.cpu)
    except (CannotBuild, OSError) as error:
        if not (advice := bundle.advice(settings.bundle)):
            raise
        raise CannotBuild(f"{error}. {advice}") from None
    return path
