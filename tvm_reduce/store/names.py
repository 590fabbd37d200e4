"""The file names of libraries. A name changes whenever the code behind it could.

The CPU is left out, because the store and bundles keep a folder for each.
"""

import hashlib
import os
from functools import cache
from pathlib import Path

from ..expr.program import Program
from ..kernel import Copy, Decisions, Kernel

TVM_VERSION = "0.27.0.post1"
"""As pinned in pyproject.toml. Looking it up would slow every start, so the worker checks it."""

_PACKAGE = Path(__file__).parents[1]
_SOURCES = (
    "codegen/*.py",
    "schedules/*.py",
    "expr/*.py",
    "ops/stages.py",
    "cpu.py",
    "dtypes.py",
    "kernel.py",
)
_READ_AT_RUN_TIME = ("tile", "distance", "fixed")
"""Decisions that reach a kernel only through its geometry."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@cache
def compiler_digest() -> str:
    """Identifies all that turns an op's mathematics into machine code."""
    paths = (path for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern)))
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in paths))
    return digest(TVM_VERSION, sources.digest())


def _identity(kernel: Kernel | Copy, decisions: Decisions) -> str:
    """Kernels of different ops or dtypes may come out the same, and then have the same one."""
    layout = (
        (kernel.pattern, kernel.length, kernel.spread, kernel.fixed)
        if isinstance(kernel, Kernel)
        else ()
    )
    compiled = sorted(item for item in decisions.items() if item[0] not in _READ_AT_RUN_TIME)
    return digest(compiler_digest(), _program_digest(kernel.program), layout, compiled)


def library_name(kernel: Kernel | Copy, decisions: Decisions) -> str:
    return f"{kernel.name}-{_identity(kernel, decisions)}.so"


def twins_of(library: Path) -> list[Path]:
    """The libraries beside it that have the same code, under the names of other kernels."""
    ending = library.name[library.name.rindex("-") :]
    return [library.with_name(name) for name in os.listdir(library.parent) if name.endswith(ending)]


def kernel_symbol(kernel: Kernel | Copy, decisions: Decisions) -> str:
    return f"kernel_{_identity(kernel, decisions)}"


def object_name(kernel: Kernel | Copy, decisions: Decisions) -> str:
    return f"{kernel_symbol(kernel, decisions)}.o"


@cache
def _program_digest(program: Program) -> str:
    """The program's own digest covers its formulas, but not how it is called."""
    operands = [
        (name, role.name, dtype) for name, role, dtype in (*program.arrays, *program.scalars)
    ]
    results = [program.values.index(value) for value in program.results.values()]
    return digest(program.digest, operands, results)
