"""Calls that PyTorch has to know of: to differentiate them, or to compile them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dtypes import FLOATS
from ..runtime import arrays, dispatch
from ..runtime.dispatch import Site
from . import eager, operator
from .stock_rules import HALVES
from .tensors import PLAIN_TYPES, is_traced, needs_gradient, plain

__all__ = ["loss_dtype", "plain", "run", "takes"]


def _is_differentiable(site: Site) -> bool:
    return needs_gradient(site.x) or any(needs_gradient(each) for each in site.parameters)


def takes(site: Site) -> bool:
    if not isinstance(site.x, Tensor):
        return False
    if site.out is not None:
        return torch.compiler.is_compiling()
    return _is_differentiable(site) or is_traced()


def loss_dtype(logits: Tensor) -> torch.dtype | None:
    return torch.float32 if logits.dtype in HALVES and torch.is_autocast_enabled("cpu") else None


def _as_tensor(parameter: Any) -> Any:
    if parameter is None or isinstance(parameter, Tensor):
        return parameter
    array = arrays.plain(parameter, "a parameter")
    kind = "float64" if array.dtype.name in FLOATS else "bool" if array.dtype == bool else "int64"
    return torch.from_numpy(array.astype(kind))


def _check_updated(value: Any, name: str) -> None:
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise RuntimeError(f"{name} is updated in place, so it cannot need a gradient")
        if value.stride() == (0,) and len(value) > 1:
            raise ValueError(f"{name} is broadcast, so its elements share memory")
        is_float = value.is_floating_point()
    else:
        is_float = arrays.plain(value, name, is_written=True).dtype.name in FLOATS
    if not is_float:
        raise TypeError(f"{name} must hold floats, as training updates it")


def _run_updating(site: Site) -> Any:
    """A graph cannot write to its inputs, so their new values are computed and then assigned."""
    given = dict(zip(site.op.arrays[1:], site.parameters))
    updated = {name: given[name] for name in site.op.updates if given[name] is not None}
    for name, value in updated.items():
        _check_updated(value, name)
    result, *new_values = _run_pure(site)
    for value, new in zip(updated.values(), new_values):
        if isinstance(value, Tensor) and is_traced():  # The size may depend on the data.
            value.copy_(new.where(new.new_full((), result.numel()) > 0, value))
        elif isinstance(value, Tensor) and result.numel():
            value.copy_(new)
        elif result.numel():
            np.copyto(value, new.numpy(), casting="unsafe")
    return result


def _run_pure(site: Site) -> Any:
    op, x, axis, option, _, scalars, parameters, form = site
    is_eager, is_differentiable = (
        type(x) in PLAIN_TYPES and not is_traced(),
        _is_differentiable(site),
    )
    # The older ONNX exporter's trace must come out the same with and without gradients.
    if op.saving is not None and (is_differentiable or op.updates or torch.jit.is_tracing()):
        op = op.saving
    if (is_differentiable or op is not site.op) and not x.is_floating_point():
        x = x.double()  # The backward kernels read x and its gradient in one dtype.
    tensors = tuple([_as_tensor(each) for each in parameters])
    own = Site(op, x, axis, option, None, op.checked(scalars), tensors, form)
    return eager.record(*own) if is_eager else operator.trace(own)


def run(site: Site) -> Any:
    if site.out is not None:  # This has no gradient, and stays outside a compiled graph.
        return torch.compiler.disable(dispatch.run_converted)(site)
    return _run_updating(site) if site.op.updates else _run_pure(site)
