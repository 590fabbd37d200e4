"""Sums, products, extremes, variances and vector norms."""

from typing import Any

import torch
from torch import Tensor

from ...ops import extremes, moments, products, softmax, stock_layers, sums
from ...ops.declare import Op, choose
from ..stock_rules import NEVER
from .replacements import Kernel, replaces
from .results import contiguous, run

Dims = list[int] | int | None


def _reduce(op: Op, x: Tensor, dim: Dims, keepdim: bool, *scalars: float) -> Any:
    """An empty list of dimensions means all of them."""
    results = run(op, x, (tuple(dim) or None) if isinstance(dim, list) else dim, keepdim, scalars)
    return tuple(map(contiguous, results)) if type(results) is tuple else contiguous(results)


def _plain(op: Op) -> Kernel:
    def ours(
        x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Any:
        return _reduce(op, x, dim, keepdim) if dtype is None or dtype is x.dtype else None

    return ours


# A threshold is low where the way back to the stock kernel takes as long as ours does.
# `sum` and `mean` of a whole tensor call these overloads.
replaces("sum.dim_IntList", least=4096)(_plain(sums.sum_))
replaces("mean.dim", least=64)(_plain(sums.mean))
replaces("nansum", least=4096)(_plain(sums.nansum))
replaces("prod", "prod.dim_int", least=NEVER, halves=16384)(_plain(products.prod))
replaces("amax", "max", least=4096)(_plain(extremes.max_))
replaces("amin", "min", least=4096)(_plain(extremes.min_))
replaces("max.dim", least=64)(_plain(stock_layers.stock_max))
replaces("min.dim", least=64)(_plain(stock_layers.stock_min))
replaces("aminmax", least=64)(_plain(extremes.minmax))
replaces("argmax", least=128)(_plain(extremes.argmax))
replaces("argmin", least=128)(_plain(extremes.argmin))


@replaces("logsumexp", least=1)
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor | None:
    return _reduce(softmax.logsumexp, x, dim, keepdim) if dim else None


def _spread(op: Op) -> Kernel:
    def ours(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
        correction = 1 if correction is None else correction
        results = _reduce(op, x, dim, keepdim, correction)
        spread = results[1] if type(results) is tuple else results
        if x.numel() <= correction * spread.numel():  # PyTorch warns, and may give infinity.
            return None
        return (spread, results[0]) if type(results) is tuple else spread

    return ours


replaces("var.correction", least=1)(_spread(moments.var))
replaces("std.correction", least=1)(_spread(moments.std))
replaces("var_mean.correction", least=1)(_spread(moments.mean_var))
replaces("std_mean.correction", least=1)(_spread(stock_layers.stock_mean_std))


@replaces("linalg_vector_norm", "norm.ScalarOpt_dim", least=4096)
def _vector_norm(
    x: Tensor,
    order: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if dtype is not None and dtype is not x.dtype:
        return None
    order = 2 if order is None else order
    return _reduce(choose("vector_norm", order), x, dim, keepdim, order)
