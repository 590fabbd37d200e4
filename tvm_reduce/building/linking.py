"""Link kernels, the planner and the thread launcher into one library that needs no Python."""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..store import folders
from ..store.files import add_library, is_intact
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


def _planner_object(store: Path) -> Path:
    """For any x86-64, so that it can tell when the kernels are not. It is built once."""
    sources = [
        _RUNTIME / "exported.pyx",
        *_RUNTIME.glob("planner/*.p*"),
        *_RUNTIME.glob("exports/*.p*"),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    path = store / f"planner-{digest[:12]}.o"
    if not is_intact(path):
        with tempfile.TemporaryDirectory() as folder:
            _run(
                folder,
                sys.executable,
                "-m",
                "cython",
                "-I",
                _PACKAGE.parent,
                sources[0],
                "-o",
                "planner.c",
            )
            _run(
                folder,
                "cc",
                "-c",
                *_PLANNER_FLAGS,
                "-I",
                sysconfig.get_path("include"),
                "planner.c",
            )
            with folders.writing():
                add_library(path, Path(folder, "planner.o").read_bytes())
    return path


def link(tables: Tables, store: Path, objects: Iterable[str]) -> bytes:
    """`objects` are the names of the kernels in the folder `store`."""
    planner = _planner_object(store)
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
        flags = ("-shared", "-fPIC", "-O2", "-s", "-fopenmp", *_LINKER_FLAGS)
        _run(folder, "cc", *flags, *inputs, "-lm", "-o", "library.so")
        return sealed(Path(folder, "library.so").read_bytes())
