"""Cycles per float32 element in the core kernels' loops on Arm, as llvm-mca models them."""

import re
import subprocess

import typer
from bench.report import table

from tvm_reduce.codegen.library import compile_function, describe
from tvm_reduce.kernel import Kernel
from tvm_reduce.ops.declare import OPS
from tvm_reduce.ops.stages import Stage
from tvm_reduce.schedules.patterns import scheduled
from tvm_reduce.schedules.space import defaults

CPUS = ("neoverse-n1", "neoverse-v2")
SQUARES, MOMENTS = {"fmla", "orr"}, {"fsub", "fmla", "fadd", "orr"}
PASSES = {
    ("norm_2", "long_rows"): [SQUARES],
    ("var", "long_rows"): [MOMENTS],
    ("batch_norm_stats", "columns"): [MOMENTS],
    ("affine_channel", "long_rows"): [{"fmla"}],
    ("log_softmax", "long_rows"): [{"fcmgt"}, {"fmla", "shl"}, {"fsub"}],
}
"""For each pass that always runs, the instructions by which its loop is known."""
_LOOP = re.compile(r"(\.LBB\w+):((?:(?!\.LBB\w+:).)*?\sb\.\w+\s+\1)\n", re.DOTALL)


def loops_of(op: str, pattern: str, cpu_name: str) -> list[list[str]]:
    """The innermost ones that load whole vectors, shortest first."""
    kernel, cpu = Kernel(Stage(OPS[op], "float32"), pattern), describe(cpu_name)
    module = compile_function(scheduled(kernel, defaults(kernel.task), cpu), cpu)
    found = _LOOP.findall(module.inspect_source("s"))
    loops = (re.findall(r"^\t([a-z].*)", body, re.MULTILINE) for _, body in found)
    return sorted(filter(elements_in, loops), key=len)


def elements_in(loop: list[str]) -> int:
    loads = (line for line in loop if re.match(r"ld\w+\tq", line) and "[sp" not in line)
    return sum(8 if line.startswith("ldp") else 4 for line in loads)


def cycles_per_element(loop: list[str], cpu_name: str, mca: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu_name}", "-iterations=1000"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 1000 / elements_in(loop)


def cycles_of(kernel: tuple[str, str], cpu_name: str, mca: str) -> float:
    loops, total = loops_of(*kernel, cpu_name), 0.0
    for marks in PASSES[kernel]:
        loop = next(each for each in loops if marks <= {line.split()[0] for line in each})
        total += cycles_per_element(loop, cpu_name, mca)
    return total


def main(mca: str = "llvm-mca") -> None:
    rows = [(*each, *(f"{cycles_of(each, cpu, mca):.2f}" for cpu in CPUS)) for each in PASSES]
    print(table(("Op", "Pattern", *CPUS), rows))


if __name__ == "__main__":
    typer.run(main)
