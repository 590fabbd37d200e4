"""Compile a scheduled function for a CPU, and link it."""

import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import codegen

from ..cpu import ARCHITECTURES, LEVELS, X86, Architecture, Cpu, compiler_for


def _target(architecture: Architecture, model: str, features: Iterable[str] = ()) -> Any:
    options = {"mtriple": architecture.triple, "mcpu": model, "mattr": list(features)}
    return tvm.target.Target({"kind": "llvm", "opt-level": 2, **options})


def _flags_of(architecture: Architecture, model: str) -> frozenset[str]:
    """Empty if LLVM does not know the model."""
    if not codegen.llvm_is_valid_cpu(model, architecture.triple):
        return frozenset()
    offered = codegen.llvm_get_cpu_features(_target(architecture, model))
    extensions = architecture.extensions.items()
    return frozenset(flag for flag, names in extensions if names.llvm in offered)


def describe(name: str) -> Cpu:
    """A generic target, or the CPU that LLVM knows by `name`."""
    if name in LEVELS:
        return Cpu(name, LEVELS[name])
    for architecture in ARCHITECTURES.values():
        if name != "generic" and codegen.llvm_is_valid_cpu(name, architecture.triple):
            return Cpu(name, _flags_of(architecture, name))
    raise ValueError(f"unknown target {name!r}: try {', '.join(LEVELS)} or an LLVM CPU name")


def _model(cpu: Cpu) -> str:
    """The one for which LLVM orders instructions."""
    if cpu.architecture is not X86:  # Arm's models imply too many extensions to list.
        return cpu.architecture.baseline
    named = codegen.llvm_get_system_cpu() if cpu.is_host else cpu.name
    # LLVM takes many virtual CPUs for ancient ones, and knows no other machine's host by its name.
    return named if _flags_of(X86, named) >= LEVELS.get(cpu.level, {""}) else cpu.level


def llvm_target(cpu: Cpu) -> tvm.target.Target:
    """Exactly `cpu`'s extensions, whatever its model implies."""
    extensions = cpu.architecture.extensions
    present = [names.llvm for flag, names in extensions.items() if flag in cpu.flags]
    absent = [names.llvm for flag, names in extensions.items() if flag not in cpu.flags]
    features = [f"+{name}" for name in present]
    features += [f"-{name}" for name in (*absent, *cpu.architecture.unused)]
    return _target(cpu.architecture, _model(cpu), features)


def compile_function(function: tirx.PrimFunc, cpu: Cpu) -> Any:
    """The function as an LLVM module."""
    target = llvm_target(cpu)
    # The stages are lowered already. TVM's usual pipeline would only simplify floats as reals.
    lower = tvm.transform.Sequential(
        [
            tirx.transform.BindTarget(target.with_host(target)),
            tvm.s_tir.transform.ConvertBlocksToOpaque(),
            tvm.s_tir.transform.LowerOpaqueBlock(),
            tirx.transform.UnrollLoop(),
            tirx.transform.AnnotateEntryFunc(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.SkipAssert(),  # Only the planner calls a kernel.
            tirx.transform.LowerTVMBuiltin(),
        ]
    )
    return codegen.build_module(
        lower(tvm.IRModule({str(function.attrs["global_symbol"]): function})), target
    )


def object_code(module: Any) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name, "o")
        return file.read()


def link(code: bytes, cpu: Cpu) -> bytes:
    """One object as a shared library."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.o").write_bytes(code)
        command = [
            *compiler_for(cpu.architecture),
            "-shared",
            "-s",
            "kernel.o",
            "-lm",
            "-o",
            "library.so",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed: {done.stderr.strip()}")
        return Path(folder, "library.so").read_bytes()
