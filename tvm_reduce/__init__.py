"""Fast and accurate CPU reductions and normalisations for NumPy arrays and PyTorch tensors."""

import importlib

from .explaining import explain
from .losses import cross_entropy
from .normalizations import (
    affine_channel,
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    normalize,
    rms_norm,
    softmax,
)
from .recording import record
from .reductions import (
    argmax,
    argmin,
    batch_norm_stats,
    logsumexp,
    max,
    mean,
    mean_var,
    min,
    minmax,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
    prod,
    std,
    sum,
    var,
    vector_norm,
)
from .runtime.settings import load
from .runtime.threads import get_num_threads, set_num_threads
from .streaming import Moments


def __getattr__(name: str) -> object:
    """`tr.torch` works without an import of its own, and costs nothing until then."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".torch", __name__)


__all__ = [
    "Moments",
    "affine_channel",
    "argmax",
    "argmin",
    "batch_norm",
    "batch_norm_stats",
    "cross_entropy",
    "explain",
    "get_num_threads",
    "group_norm",
    "layer_norm",
    "load",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "mean_var",
    "min",
    "minmax",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanstd",
    "nansum",
    "nanvar",
    "normalize",
    "prod",
    "record",
    "rms_norm",
    "set_num_threads",
    "softmax",
    "std",
    "sum",
    "var",
    "vector_norm",
]
