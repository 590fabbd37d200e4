"""The typed public functions, and `Moments`."""

import sys

from . import functions, moments

moments.Moments.__module__ = "tvm_reduce"

# Earlier pickles name these modules.
for _name in ("losses", "normalizations", "reductions"):
    sys.modules[f"tvm_reduce.{_name}"] = functions
sys.modules["tvm_reduce.streaming"] = moments
