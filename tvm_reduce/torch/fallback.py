"""When a swapped module runs our kernels, and when its stock code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .stock_rules import NEVER
from .tensors import PLAIN_TYPES, is_watched

# The fewest elements at which a kernel repays its call: without gradients, and with them.
FEWEST = {
    "batch_norm": (1 << 14, 1 << 17),
    "batch_norm, channels last": (1 << 16, 1 << 19),
    "batch_norm, inference": (1 << 18, 1 << 20),
    # The stock code need not keep x for backward, and ours would.
    "batch_norm, frozen": (1, NEVER),
    "cross_entropy": (1 << 16, 1 << 18),
    "group_norm": (1 << 15, 1 << 19),
    "group_norm, channels last": (1 << 17, NEVER),
    "instance_norm": (1, 1 << 15),
    "layer_norm": (1 << 15, 1 << 19),
    "rms_norm": (1, 1),
    "softmax": (1 << 14, 1 << 17),
}
_is_compiling = torch.compiler.is_compiling
_is_transformed = torch._C._are_functorch_transforms_active
_is_overridden = torch._C._is_torch_function_mode_enabled


def is_ordinary(x: Any) -> bool:
    """Whether x is a dense CPU tensor of floats, in a call that nothing traces or transforms."""
    return (
        not _is_compiling()
        and type(x) in PLAIN_TYPES
        and not (is_watched() or _is_transformed() or _is_overridden())
        and x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.is_floating_point()
    )


def pays(kind: str, x: Tensor, *operands: Any) -> bool:
    """Whether the operands are plain tensors or None, and x is large enough to gain."""
    fewest, with_gradients = FEWEST[kind]
    if (size := x.numel()) < fewest:
        return False
    needs_gradient = x.requires_grad
    for each in operands:
        if each is not None:
            if type(each) not in PLAIN_TYPES:
                return False
            needs_gradient = needs_gradient or each.requires_grad
    return size >= with_gradients or not (needs_gradient and torch.is_grad_enabled())


def attempt(fused: Callable[..., Any], *arguments: Any) -> Any:
    """None if `fused` declines or refuses. The stock code then has the result, or the error."""
    try:
        return fused(*arguments)
    except ValueError, TypeError, IndexError:
        return None


def with_fallback(stock: type[nn.Module], fused: Callable[..., Any]) -> Callable[..., Any]:
    """A forward method that tries `fused`, and else runs that of `stock`."""
    stock_forward = stock.forward

    @functools.wraps(stock_forward)
    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        # A forward that was patched since may compute something else.
        if inputs and is_ordinary(inputs[0]) and not named and stock.forward is stock_forward:
            result = attempt(fused, self, *inputs)
            if result is not None:
                return result
        return stock.forward(self, *inputs, **named)

    return forward


class Swapped:
    """The first base of every swapped class. The second is its stock class."""
