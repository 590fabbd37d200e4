"""softmax and log_softmax, forward and backward. Their results are always contiguous."""

import torch
from torch import Tensor

from ...ops import softmax, stock_layers
from ...ops.declare import Op
from ..stock_rules import HALVES
from .replacements import Kernel, replaces
from .results import contiguous, run


def _forward(op: Op) -> Kernel:
    def ours(x: Tensor, dim: int, half_to_float: bool) -> Tensor | None:
        return None if half_to_float else contiguous(run(op, x.contiguous(), dim))

    return ours


def _backward(op: Op, wins_on_rows: tuple[torch.dtype, ...]) -> Kernel:
    """Along the last dimension, PyTorch's kernel is as quick in all but these dtypes."""

    def ours(grad: Tensor, result: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor | None:
        if dim in (-1, grad.ndim - 1) and input_dtype not in wins_on_rows:
            return None
        if not (grad.dtype is result.dtype is input_dtype and grad.shape == result.shape):
            return None
        return contiguous(run(op, result.contiguous(), dim, False, (), (grad,)))

    return ours


replaces("_softmax", least=1024)(_forward(softmax.softmax))
replaces("_log_softmax", least=1024)(_forward(softmax.log_softmax))
replaces("_softmax_backward_data", least=1 << 20, halves=1 << 16)(
    _backward(stock_layers.stock_softmax_backward, wins_on_rows=())
)
replaces("_log_softmax_backward_data", least=1 << 16, halves=1 << 14)(
    _backward(stock_layers.stock_log_softmax_backward, wins_on_rows=(torch.float64, *HALVES))
)
