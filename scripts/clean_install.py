"""Time a script of 50 mixed calls against NumPy, in an environment with just the two wheels.

Its argument is the folder that `tvm-reduce build --wheel` wrote to. The script gets no compiler,
no TVM and no store that it could write.
"""

import subprocess
import tempfile
import venv
from pathlib import Path

import typer
from bench.programs import process_seconds

SCRIPT = """
import numpy as np
import {0} as library
base = np.resize(np.random.default_rng(0).integers(0, 256, 10_007), (2000, 1500))
names = ("sum", "mean", "std", "max", "argmin", "nanvar")
calls = [(name, axis) for name in names for axis in (0, 1, None)]
arrays = [base.astype(dtype) for dtype in ("float32", "float64", "uint8")]
for x, (name, axis) in [(x, call) for x in arrays for call in calls][:50]:
    getattr(library, name)(x, axis)
"""
LOADING = """
import time, numpy as np, tvm_reduce as tr
start = time.perf_counter()
tr.sum(np.ones(3))
print(f"first call, with loading: {(time.perf_counter() - start) * 1e3:.0f} ms")
"""


def main(wheels: Path) -> None:
    (kernels,) = wheels.glob("tvm_reduce_kernels-*.whl")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python, root = f"{folder}/bin/python", Path(__file__).parents[1]
        pip = [python, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, root], check=True)
        subprocess.run([*pip, "install", kernels], check=True)
        subprocess.run([*pip, "install", "--no-deps", *Path(folder).glob("*.whl")], check=True)
        bare = {"env": {"PATH": "", "TVM_REDUCE_CACHE": "/sys/kernel/store"}, "cwd": "/"}
        scripts = map(SCRIPT.format, ("tvm_reduce", "numpy"))
        ours, numpy = process_seconds(*scripts, python=python, **bare)
        subprocess.run([python, "-c", LOADING], check=True, **bare)
    print(f"wheel: {kernels.stat().st_size / 1e6:.1f} MB")
    print(f"50 calls: {ours:.2f} s; NumPy {numpy:.2f} s")


if __name__ == "__main__":
    typer.run(main)
