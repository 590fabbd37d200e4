"""PyTorch tensors at the boundary. Imported when the first one is seen."""

import ctypes
import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from ..dtypes import numpy_dtype
from ..planning.pieces import Array
from .arrays import KINDS, UNUSUAL, Kind, Layout, is_recorded

HUGE_RESULT_BYTES = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_grad_enabled, _modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    return _is_compiling() or _is_tracing() or _modes() > 0 or forward_ad._current_level >= 0


def _layout(tensor: torch.Tensor) -> Layout:
    try:
        # A tensor without storage of its own has no address.
        if not tensor.is_cpu or tensor.is_neg() or not tensor.data_ptr():
            return UNUSUAL
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad and _grad_enabled()
    except RuntimeError:
        return UNUSUAL


def plain_tensor(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}; tvm_reduce works on the CPU")
    subclassed = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or subclassed:
        raise TypeError(f"{name} must be an ordinary dense tensor")
    if is_recorded(tensor) or forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"{name} needs a gradient, but this call would record none; detach it")
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError(f"{name} has no data: its storage was freed or never made")
    return (tensor if type(tensor) in KINDS else tensor.as_subclass(torch.Tensor)).resolve_neg()


def _view(tensor: torch.Tensor) -> Array:
    # Tensor.numpy() would forbid resizing the tensor for good.
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.int16)).view(numpy_dtype("bfloat16"))
    return np.from_dlpack(tensor)


def _allocator(template: Array) -> Callable[[], torch.Tensor]:
    strides = tuple(stride // template.itemsize for stride in template.strides)
    # What torch.compile's own code allocates with, in half the time of `torch.empty`.
    allocate = partial(
        _empty_strided_cpu, template.shape, strides, getattr(torch, template.dtype.name)
    )

    def allocate_huge() -> torch.Tensor:
        # As NumPy does: faulting in small pages would take longer than the kernel.
        result = allocate()
        start = result.data_ptr() + mmap.PAGESIZE - 1 & -mmap.PAGESIZE
        _madvise(start, result.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        return result

    return allocate if template.nbytes < HUGE_RESULT_BYTES else allocate_huge


def _before_writing(tensor: torch.Tensor, name: str) -> None:
    # So that autograd notices if it saved the old values.
    torch.autograd.graph.increment_version(tensor)


KINDS[torch.Tensor] = KINDS[torch.nn.Parameter] = Kind(
    _layout, is_watched, "{}.data_ptr()", _view, _allocator, _before_writing
)
