"""Compiles the call path and the thread launcher. All else is in pyproject.toml."""

from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

call_path = Extension(
    "tvm_reduce.runtime.compiled",
    ["tvm_reduce/runtime/compiled.pyx"],
    include_dirs=[numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    # The planner's loops have two or three turns, which vectors only slow down. Its small structs
    # should stay in registers, which takes much inlining.
    extra_compile_args=Path("tvm_reduce/runtime/planner/flags.txt").read_text().split(),
)
functions = Extension("tvm_reduce.api.compiled", ["tvm_reduce/api/compiled.pyx"])
gate = Extension("tvm_reduce.torch.aten.gate", ["tvm_reduce/torch/aten/gate.py"])
# Not a Python module: it is loaded at the first call, so that an import does not start OpenMP.
launcher = Extension(
    "tvm_reduce.runtime.launch",
    ["tvm_reduce/runtime/launch.c"],
    depends=["tvm_reduce/runtime/modes.h", "tvm_reduce/runtime/process.h"],
    libraries=["dl", "pthread"],
)
setup(
    ext_modules=[
        *cythonize([call_path, functions, gate], build_dir="build"),
        launcher,
    ]
)
