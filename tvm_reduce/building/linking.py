"""Link kernels, the planner and the thread launcher into one library that needs no Python."""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..cpu import Architecture, Cpu, compiler_for, host
from ..store import folders
from ..store.files import add_library, is_intact
from ..store.libraries import library_folder
from ..store.seals import sealed
from .tables import Tables

_PACKAGE = Path(__file__).parents[1]
_RUNTIME = _PACKAGE / "runtime"
_PLANNER_FLAGS = (
    *(_RUNTIME / "planner/flags.txt").read_text().split(),
    *("-fwrapv", "-fPIC", "-ffunction-sections", "-fdata-sections"),
)
_LINKER_FLAGS = (
    "-Wl,--gc-sections,--version-script=exported.map,-T,layout.ld,-z,noexecstack",
    "-Wl,-z,nodelete",  # Unloading it would leave OpenMP's threads without their code.
)
# With the kernels last, a library that was cut short still loads, and can say that it is damaged.
_LAYOUT = """SECTIONS {
  . = ALIGN(CONSTANT(MAXPAGESIZE));
  .kernels : { objects/*(.text .text.* .rodata .rodata.*) }
} INSERT AFTER .bss;"""


def _run(folder: str, *command: str | Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"building the library failed: {done.stderr.strip()[-2000:]}")


def _compile_planner(folder: str, architecture: Architecture) -> bytes:
    source, headers = _RUNTIME / "exported.pyx", Path(sysconfig.get_path("include"))
    _run(folder, sys.executable, "-m", "cython", "-I", _PACKAGE.parent, source, "-o", "planner.c")
    # Debian's Python.h wants a file for each architecture. Nothing of it is linked, so any will do.
    Path(folder, architecture.triple).symlink_to(headers.with_name(host().architecture.triple))
    includes = ("-I", headers, *(("-I", ".") * (architecture is not host().architecture)))
    _run(folder, *compiler_for(architecture), "-c", *_PLANNER_FLAGS, *includes, "planner.c")
    return Path(folder, "planner.o").read_bytes()


def _planner_object(architecture: Architecture) -> Path:
    """For any CPU of the architecture, so that it can tell when the kernels are not."""
    sources = [
        _RUNTIME / "exported.pyx",
        *_RUNTIME.glob("planner/*.p*"),
        *_RUNTIME.glob("exports/*.p*"),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    path = library_folder(Cpu(architecture.name, frozenset())) / f"planner-{digest[:12]}.o"
    if not is_intact(path):
        with tempfile.TemporaryDirectory() as folder:
            code = _compile_planner(folder, architecture)
        with folders.writing():
            add_library(path, code)
    return path


def link(tables: Tables, store: Path, objects: Iterable[str], cpu: Cpu) -> bytes:
    """`objects` are the names of the kernels in the folder `store`."""
    planner = _planner_object(cpu.architecture)
    exported = ["tvm_reduce_run", "tvm_reduce_routine_*", "tvm_reduce_thread_count"]
    exported += [f"__tvm_ffi_{name}" for name in tables.functions]
    files = {
        "tables.c": tables.source(),
        "layout.ld": _LAYOUT,
        "exported.map": f"{{ global: {'; '.join(exported)}; local: *; }};",
        "objects.txt": "\n".join(f"objects/{name}" for name in objects),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "objects").symlink_to(store)
        for name, text in files.items():
            Path(folder, name).write_text(text)
        inputs = ("tables.c", _RUNTIME / "launch.c", planner, "@objects.txt")
        flags = ("-shared", "-fPIC", "-O2", "-s", "-pthread", *_LINKER_FLAGS)
        compiler = compiler_for(cpu.architecture)
        _run(folder, *compiler, *flags, *inputs, "-lm", "-ldl", "-o", "library.so")
        return sealed(Path(folder, "library.so").read_bytes())
