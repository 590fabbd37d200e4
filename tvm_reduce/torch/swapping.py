"""Put tvm_reduce's kernels under a PyTorch model's normalisation layers and losses."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from .fallback import Swapped, with_fallback
from .model_losses import fused_loss, loss_of
from .model_norms import fused_for
from .modules import REPLACEMENTS

_NORM_NAME = re.compile(r"norm(?!al(?!i[sz]))|softm(ax|in)", re.IGNORECASE)
_NORM_CALLS = {"rsqrt", "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}


def _reduce(module: Any, protocol: int) -> Any:
    """A class that was made here has no name to pickle, so its stock class is pickled."""
    if Swapped not in type(module).__bases__:
        return object.__reduce_ex__(module, protocol)
    return restored, (type(module).__bases__[1],), module.__getstate__()


def restored(stock: Any) -> nn.Module:
    """An empty module, swapped if its code is still a known norm. Pickles name this function."""
    module = object.__new__(stock)
    fused = fused_for(module)
    return module if fused is None else object.__new__(_subclass(stock, stock.forward, fused))


@functools.cache
def _subclass(stock: type[nn.Module], _forward: Any, fused: Callable[..., Any]) -> Any:
    """It keeps the stock name, by which transformers finds the norms to initialise."""
    members = {"forward": with_fallback(stock, fused), "__reduce_ex__": _reduce}
    return type(stock.__name__, (Swapped, stock), members | {"__module__": __package__})


def _replacement(module: nn.Module) -> type | str:
    """The class to swap in, or the reason that there is none."""
    stock: Any = type(module)
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats:
        return "instance norm with running statistics is not supported"
    if isinstance(module, nn.Softmax | nn.LogSoftmax) and module.dim is None:
        return "dim is not given"
    if Swapped in stock.__bases__:
        return stock
    if stock in REPLACEMENTS:
        return REPLACEMENTS[stock]
    if stock.__module__.startswith("torch.nn.modules."):
        return f"there is no kernel for {stock.__name__}"
    if not module._modules and (fused := fused_for(module)):
        if stock.__reduce_ex__ is object.__reduce_ex__ and stock.__reduce__ is object.__reduce__:
            return _subclass(stock, stock.forward, fused)
        return f"{stock.__name__} has its own way of pickling"
    if isinstance(module, tuple(REPLACEMENTS)):
        return f"{stock.__name__} is a subclass, which may compute something else"
    return f"the source of {stock.__name__}.forward is missing, or is not a known formula"


def accelerate[Model: nn.Module](model: Model) -> Model:
    """Swap the normalisation, softmax and loss modules in place, and return `model`.

    Only each module's class changes, so its parameters, buffers and hooks stay as they are.
    """
    for module in model.modules():
        stock, own = type(module), _replacement(module)
        if isinstance(own, type):
            module.__class__ = own
            if stock in REPLACEMENTS:  # By this, torch.fx knows not to trace into the module.
                module.__module__ = stock.__module__
        if (loss := loss_of(module)) and (fused := fused_loss(loss)):
            module.loss_function = fused
    return model


def _is_norm_like(module: nn.Module) -> bool:
    if isinstance(module, (Swapped, *REPLACEMENTS)):
        return True
    if any(_NORM_NAME.search(each.__name__) for each in type(module).__mro__):
        # Some blocks are named after the norms that they hold.
        return not any(_is_norm_like(each) for each in module.modules() if each is not module)
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return not module._modules and code is not None and not _NORM_CALLS.isdisjoint(code.co_names)


def left_alone(model: nn.Module) -> dict[str, str]:
    """The norms, softmaxes and losses that `accelerate` does not swap, by name, with the reason."""
    reasons = {}
    for name, module in model.named_modules():
        if _is_norm_like(module) and isinstance(reason := _replacement(module), str):
            reasons[name] = reason
        if (loss := loss_of(module)) and not fused_loss(loss):
            reasons[f"{name}.loss_function".lstrip(".")] = (
                "it is not the causal or masked language-model loss of transformers"
            )
    return reasons
