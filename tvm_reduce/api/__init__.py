"""The typed public functions, and `Moments`. Users call the functions in their compiled form."""

import sys
from functools import update_wrapper

from ..ops.declare import FUNCTIONS
from ..runtime.dispatch import trace_as
from . import compiled, losses, moments, normalizations, reductions

_sources = vars(losses) | vars(normalizations) | vars(reductions)
for _name in FUNCTIONS:
    _function = update_wrapper(vars(compiled)[_name], _sources[_name])
    _function.__module__ = "tvm_reduce"  # Pickles then name no inner module.
    trace_as(_function, _sources[_name])
moments.Moments.__module__ = "tvm_reduce"

# Earlier pickles name these modules.
for _name in ("losses", "normalizations", "reductions"):
    sys.modules[f"tvm_reduce.{_name}"] = compiled
sys.modules["tvm_reduce.streaming"] = moments
