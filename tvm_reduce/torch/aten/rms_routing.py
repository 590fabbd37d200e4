"""The way to RMS norm, which on the CPU PyTorch composes of other operators, above autograd.

In plain eager calls it becomes one operator, with the derivatives that it has on a GPU. Whatever
traces or transforms a program must still see its parts. Tracers stop taking an operator apart
once it has a CPU kernel, so ours sits under `BackendSelect`, the key just before.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.library import Library, get_kernel

from ..tensors import is_watched
from .replacements import REPLACEMENTS, Kernel, choosing, never_traced

FORWARD, BACKWARD = "_fused_rms_norm", "_fused_rms_norm_backward"
_OPERATOR = getattr(torch.ops.aten, FORWARD).default
_BELOW_AUTOGRAD = DispatchKeySet(DispatchKey.CPU).add(DispatchKey.BackendSelect)
_AT_AUTOGRAD = _BELOW_AUTOGRAD.add(DispatchKey.AutogradCPU)
_in_parts = partial(_OPERATOR._op_dk, DispatchKey.CompositeImplicitAutograd)


def _composed_backward(*arguments: Any) -> Any:
    from torch._decomp import decomposition_table  # It is slow to import, and seldom needed.

    return decomposition_table[getattr(torch.ops.aten, BACKWARD).default](*arguments)


@cache
def register_backward() -> Library:
    """It replaces nothing and stays for good, as a backward pass may come after `disable`."""
    library = Library("aten", "IMPL")
    library.impl(BACKWARD, choosing(REPLACEMENTS[BACKWARD], _composed_backward), "CPU")
    return library


@cache
def _recording_kernel() -> Kernel:
    """Autograd's own, which the dispatcher hands out only while there is a CPU kernel."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(FORWARD, _in_parts, "CPU")
        return get_kernel(_OPERATOR, "AutogradCPU").call_boxed


def forward_kernels() -> dict[str, Kernel]:
    """By dispatch key. They take the call's keys first."""
    record, chosen = _recording_kernel(), choosing(REPLACEMENTS[FORWARD], _in_parts)

    @never_traced
    def at_autograd(keys: DispatchKeySet, x: Tensor, *rest: Any) -> Any:
        if keys != _AT_AUTOGRAD or not x.is_contiguous() or is_watched():
            return _in_parts(x, *rest)
        return record(keys, x, *rest)

    @never_traced
    def below_autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        if keys == _BELOW_AUTOGRAD:
            return chosen(*arguments)
        return _OPERATOR.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments)

    return {"AutogradCPU": at_autograd, "BackendSelect": below_autograd}
