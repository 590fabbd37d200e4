"""The language-model losses of transformers, without their float32 copy of the logits.

Their own code still shifts the labels and scales the loss. It is only handed logits that put off
their conversion, so whatever it does with its other arguments stays as it is.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .fallback import attempt, is_ordinary, pays
from .layers import loss_in
from .stock_rules import HALVES

_HOME = "transformers.loss.loss_utils"
_SERVED = ("ForCausalLMLoss", "ForMaskedLMLoss")
_CROSS_ENTROPY = nn.functional.cross_entropy


class _Logits:
    """Stands for logits in `dtype`. Any use but a view or cross entropy converts them."""

    def __init__(self, stored: Tensor, dtype: torch.dtype) -> None:
        self.stored, self.dtype, self.device = stored, dtype, stored.device

    def float(self) -> _Logits:
        return _Logits(self.stored, torch.float32)

    def view(self, *shape: Any) -> _Logits:
        return _Logits(self.stored.view(*shape), self.dtype)

    def converted(self) -> Tensor:
        return self.stored.to(self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.converted(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.converted()[index]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any, named: Any = None) -> Any:
        named = named or {}
        if function is _CROSS_ENTROPY and isinstance(given[0], cls):
            loss = attempt(lambda: given[0].cross_entropy(*given[1:], **named))
            if loss is not None:
                return loss
        given, named = tree_map_only(cls, cls.converted, (given, named))
        return function(*given, **named)

    def cross_entropy(self, target: Tensor, size_average: Any, reduce: Any, **options: Any) -> Any:
        if size_average is not None or reduce is not None:
            return None
        return loss_in(self.dtype, self.stored, target, **options)


def _is_original(function: Any) -> bool:
    """Whether this, and the functions that it calls, are transformers' own and not patches."""
    home = vars(sys.modules[_HOME])
    if not inspect.isfunction(function) or function.__globals__ is not home:
        return False
    called = (home[name] for name in function.__code__.co_names if callable(home.get(name)))
    return all(map(_is_original, called))


def _is_served(function: Any) -> bool:
    return (
        _is_original(function)
        and function.__name__ in _SERVED
        and nn.functional.cross_entropy is _CROSS_ENTROPY
    )


class FusedLoss:
    """A model's `loss_function`. Pickles name this class."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, logits: Any, *others: Any, **named: Any) -> Any:
        if (
            is_ordinary(logits)
            and logits.dtype in (torch.float32, *HALVES)
            and logits.is_contiguous()
            and pays("cross_entropy", logits)
            and _is_served(self.stock)
        ):
            logits = _Logits(logits, logits.dtype)
        return self.stock(logits, *others, **named)


def loss_of(module: nn.Module) -> Any:
    """The loss function that a model of transformers calls. None for any other module."""
    if _HOME not in sys.modules:
        return None
    if not isinstance(getattr(type(module), "loss_function", None), property):
        return None
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or "loss_function" not in code.co_names:
        return None
    owner = next(each for each in type(module).__mro__ if "loss_function" in vars(each))
    if owner.__module__ != "transformers.modeling_utils":
        return None
    # The property itself logs a warning where it falls back on the causal loss.
    by_type = sys.modules[_HOME].LOSS_MAPPING
    default = by_type.get(getattr(module, "loss_type", None), by_type["ForCausalLM"])
    return getattr(module, "_loss_function", default)


def fused_loss(function: Any) -> FusedLoss | None:
    if isinstance(function, FusedLoss):
        return function
    return FusedLoss(function) if _is_served(function) else None
