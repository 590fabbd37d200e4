"""What PyTorch's own norms accept, and their defaults. A call that they would refuse raises."""

from collections.abc import Sequence

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
NEVER = 1 << 62
"""As a threshold of size: PyTorch's kernel is as quick as ours at every size."""


def parameter_dtype(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> torch.dtype:
    """Also that of the statistics. It is the dtype of x, or float32 beside a half type."""
    dtype = None
    for each in parameters:
        if each is not None:
            dtype = dtype or each.dtype
            if each.dtype is not dtype or each.shape != shape:
                raise ValueError("the parameters differ in dtype, or do not fit x")
    if dtype is None or dtype is x.dtype or (dtype is torch.float32 and x.dtype in HALVES):
        return dtype or x.dtype
    raise TypeError("the parameters' dtype does not go with that of x")


def last_axes(x: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError("x does not end in the normalised shape")
    return tuple(range(-len(shape), 0))


def rms_eps(x: Tensor, eps: float | None) -> float:
    return torch.finfo(torch.float32 if x.dtype in HALVES else x.dtype).eps if eps is None else eps
