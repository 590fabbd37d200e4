"""Compile kernels, and the thread launcher, to shared libraries."""

import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import codegen

from ..cpu import FEATURES, Cpu
from ..kernel import Decisions, Kernel
from ..runtime.names import TVM_VERSION, library_name
from ..schedules.patterns import PATTERNS

LAUNCHER_SOURCE = Path(__file__).parents[1] / "runtime" / "launch.c"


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


def compile_kernel(kernel: Kernel, decisions: Decisions, cpu: Cpu) -> Any:
    """The kernel as an LLVM module."""
    function = PATTERNS[kernel.pattern](kernel, decisions, cpu).function()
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
            tirx.transform.LowerTVMBuiltin(),
        ]
    )
    return codegen.build_module(lower(tvm.IRModule({kernel.name: function})), target)


def _link(folder: str, *arguments: str) -> bytes:
    command = ["cc", "-shared", "-fPIC", "-s", *arguments, "-o", "library.so"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"cc failed: {done.stderr.strip()}")
    return Path(folder, "library.so").read_bytes()


def _check_name(name: str, kernel: Kernel | None, decisions: Decisions) -> None:
    """Other code than the caller expects would stay in the store under the caller's name."""
    if tvm.__version__ != TVM_VERSION:
        raise RuntimeError(
            f"tvm_reduce needs apache-tvm=={TVM_VERSION}, but {tvm.__version__} is installed"
        )
    if name != library_name(kernel, decisions):
        raise RuntimeError("tvm_reduce has changed on disk since it was imported; restart Python")


# A timer's signal handler may ask for the same library many times before the first is built.
@lru_cache(maxsize=16)
def build(
    name: str, kernel: Kernel | None, decided: tuple[tuple[str, int], ...], cpu: Cpu
) -> bytes:
    """The library of `kernel`, or of the thread launcher if that is None."""
    decisions = dict(decided)
    _check_name(name, kernel, decisions)
    with tempfile.TemporaryDirectory() as folder:
        if kernel is None:
            return _link(folder, "-O2", "-fopenmp", str(LAUNCHER_SOURCE))
        compile_kernel(kernel, decisions, cpu).write_to_file(f"{folder}/kernel.o", "o")
        return _link(folder, "kernel.o", "-lm")
