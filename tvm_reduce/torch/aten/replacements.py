"""How a replacement is declared, and the kernel that chooses between it and the stock one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from ..stock_rules import HALVES, NEVER
from .gate import Gate

Kernel = Callable[..., Any]
_NEVER_TRACED = eval_frame._FrameExecStrategy(
    eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP
)


class Replacement(NamedTuple):
    ours: Kernel
    """Takes the operator's arguments, and gives None for a call that it leaves to PyTorch."""
    least: dict[torch.dtype, int]
    """By dtype, the fewest elements of the first argument for which it is the quicker way."""


REPLACEMENTS: dict[str, Replacement] = {}


def replaces(*operators: str, least: int, halves: int = 0) -> Callable[[Kernel], Kernel]:
    """`halves` is the threshold of the half types, where that is not `least`."""
    sizes = {torch.float32: least, torch.float64: least} | dict.fromkeys(HALVES, halves or least)

    def declare(ours: Kernel) -> Kernel:
        REPLACEMENTS.update(dict.fromkeys(operators, Replacement(ours, sizes)))
        return ours

    return declare


def never_traced(kernel: Kernel) -> Kernel:
    """A compiled function may call an operator eagerly, while torch.compile watches for frames."""
    eval_frame.set_code_exec_strategy(kernel.__code__, _NEVER_TRACED)
    return kernel


def choosing(replacement: Replacement, stock: Kernel) -> Kernel:
    ours, least = replacement.ours, dict(replacement.least)

    @never_traced
    def kernel(first: Tensor, *rest: Any, **keywords: Any) -> Any:
        if first.numel() >= least.get(first.dtype, NEVER):
            try:
                if (results := ours(first, *rest, **keywords)) is not None:
                    return results
            except TypeError, ValueError:
                pass  # PyTorch either takes these arguments, or has its own error for them.
            except RuntimeError, OSError:
                least[first.dtype] = NEVER  # Each further try to build a kernel would be slow.
        return stock(first, *rest, **keywords)

    return Gate(min(least.values()), stock, kernel)
