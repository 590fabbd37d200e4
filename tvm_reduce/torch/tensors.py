"""Which tensors the call path can read, and how it allocates new ones."""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from ..dtypes import NAMES
from ..runtime import compiled
from . import eager

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_is_tracing, _modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    """Whether PyTorch may have to know of a call, whatever its tensors are."""
    return _is_tracing() or _modes() > 0 or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether `torch.compile`, the older ONNX exporter or `make_fx` is building a graph."""
    if torch.compiler.is_compiling() or _is_tracing():
        return True
    return _modes() > 0 and bool(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY))


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def plain(tensor: Tensor, name: str, is_written: bool) -> Tensor:
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}; tvm_reduce works on the CPU")
    subclassed = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or subclassed:
        raise TypeError(f"{name} must be an ordinary dense tensor")
    if is_traced() or needs_gradient(tensor) or forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"{name} needs a gradient, but this call would record none; detach it")
    if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(f"{name} has no data: its storage was freed or never made")
    if is_written and tensor.is_neg():
        raise ValueError(f"{name} is a lazily negated tensor, and cannot be written")
    return (tensor if type(tensor) in PLAIN_TYPES else tensor.as_subclass(Tensor)).resolve_neg()


def _allocate_large(*layout: Any) -> Tensor:
    """In huge pages, as NumPy does: faulting in small ones would take longer than the kernel."""
    result = _empty_strided_cpu(*layout)
    start = result.data_ptr() + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
    _madvise(start, result.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return result


FUNCTIONS = {
    "is_watched": is_watched,
    "records_gradients": torch.is_grad_enabled,
    "record": eager.record,
    # What torch.compile's own code allocates with, in half the time of `torch.empty`.
    "allocate": _empty_strided_cpu,
    "allocate_large": _allocate_large,
    # So that autograd notices if it saved the old values.
    "before_writing": torch.autograd.graph.increment_version,
}
DTYPES = [getattr(torch, name) if name else None for name in NAMES]
compiled.read_tensors_with(compiled.Tensors(PLAIN_TYPES, DTYPES, **FUNCTIONS))
