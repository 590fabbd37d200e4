"""Fast and accurate CPU reductions and normalisations for NumPy arrays and PyTorch tensors."""

import importlib
from typing import TYPE_CHECKING

from .api.explaining import explain as explain
from .api.functions import *  # noqa: F403
from .api.moments import Moments as Moments
from .api.recording import record as record
from .ops.declare import FUNCTIONS
from .runtime import adapters
from .runtime.threads import get_num_threads as get_num_threads, set_num_threads as set_num_threads
from .store.settings import load as load

__version__ = "0.3.1"


def _tensors() -> adapters.Adapter:
    from .torch import adapter

    return adapter


def _dask_arrays() -> adapters.Adapter:
    from . import dask

    return dask


def _masked_arrays() -> adapters.Adapter:
    from . import masked

    return masked


adapters.register("numpy.ma", "MaskedArray", _masked_arrays)
adapters.register("torch", "Tensor", _tensors)
adapters.register("dask.array", "Array", _dask_arrays)


class _OnFirstUse:
    """Lets `tr.torch` work without an import of its own, which then replaces this.

    A `__getattr__` of the module would do that too, but slow down every `tr.sum`.
    """

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(".torch", __name__), name)


if TYPE_CHECKING:
    from . import torch as torch
else:
    torch = _OnFirstUse()

if not TYPE_CHECKING:  # A type checker reads the imports instead.
    __all__ = sorted(
        [*FUNCTIONS, "Moments", "explain", "get_num_threads", "load", "record", "set_num_threads"]
    )
