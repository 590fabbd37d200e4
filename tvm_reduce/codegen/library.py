"""Compile a scheduled function for a CPU, and link it."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import codegen

from ..cpu import FEATURES, Cpu


def describe(name: str) -> Cpu:
    """The CPU that LLVM knows by `name`."""
    if not codegen.llvm_is_valid_cpu(name, codegen.llvm_get_system_triple()):
        raise ValueError(f"unknown target {name!r}: try x86-64-v3, x86-64-v4 or an LLVM CPU name")
    offered = codegen.llvm_get_cpu_features(tvm.target.Target({"kind": "llvm", "mcpu": name}))
    return Cpu(name, frozenset(flag for flag, feature in FEATURES.items() if feature in offered))


def llvm_target(cpu: Cpu) -> tvm.target.Target:
    """Exactly `cpu`'s features: a hypervisor may hide some that the model name implies."""
    model = codegen.llvm_get_system_cpu() if cpu.is_host else cpu.name
    if not codegen.llvm_is_valid_cpu(model, codegen.llvm_get_system_triple()):
        model = cpu.level  # A bundle that was built on another machine, for that machine.
    absent = [f"-{feature}" for flag, feature in FEATURES.items() if flag not in cpu.flags]
    return tvm.target.Target({"kind": "llvm", "mcpu": model, "mattr": absent, "opt-level": 2})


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


def link(code: bytes) -> bytes:
    """One object as a shared library."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.o").write_bytes(code)
        command = ["cc", "-shared", "-fPIC", "-s", "kernel.o", "-lm", "-o", "library.so"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"cc failed: {done.stderr.strip()}")
        return Path(folder, "library.so").read_bytes()
