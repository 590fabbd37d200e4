"""The norms that model libraries write out by hand: their formulas, and the same on our kernels."""

import functools
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..api import functions
from . import layers
from .fallback import pays
from .formulas import formula_of, normalized
from .stock_rules import HALVES
from .tensors import needs_gradient

Eps = Callable[[Any], Any]
# These norms work in float32, so float64 is left to them.
_NARROW = (torch.float32, *HALVES)


def _suits(x: Tensor, weight: Any, eps: Any) -> bool:
    return (
        x.dtype in _NARROW
        and x.ndim > 0
        and isinstance(eps, float | int)
        and pays("rms_norm", x, weight)
        and (weight is None or weight.dtype in _NARROW)
    )


def _rms(x: Tensor, weight: Tensor | None, eps: float) -> Any:
    return functions.rms_norm(layers.safe_to_save(x, weight), weight, eps=eps)


def _rounded_then_scaled(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """Llama, Qwen and Mistral. A wider weight widens the result."""
    weight, eps = module.weight, eps_of(module)
    if weight is None or not _suits(x, weight, eps):
        return None
    return _rms(x, weight, eps) if weight.dtype == x.dtype else weight * _rms(x, None, eps)


def _scaled(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """OLMo and Helium. The result has the dtype of x."""
    weight, eps = module.weight, eps_of(module)
    return _rms(x, weight, eps) if weight is not None and _suits(x, weight, eps) else None


def _scaled_about_one(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """Gemma."""
    weight, eps = module.weight, eps_of(module)
    return _rms(x, 1.0 + weight.float(), eps) if _suits(x, weight, eps) else None


def _unscaled(eps_of: Eps, module: Any, x: Tensor) -> Any:
    eps = eps_of(module)
    return _rms(x, None, eps) if _suits(x, None, eps) else None


def _scaled_if_asked(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """Later Gemmas."""
    return (_scaled if module.with_scale else _unscaled)(eps_of, module, x)


def _in_dtype_of_weight(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """T5."""
    weight, eps = module.weight, eps_of(module)
    if not _suits(x, weight, eps):
        return None
    if weight.dtype == x.dtype:
        return _rms(x, weight, eps)
    return _rms(x.float(), weight, eps).to(weight.dtype)


def _frozen_batch_norm(eps_of: Eps, module: Any, x: Tensor) -> Any:
    operands = (module.running_mean, module.running_var, module.weight, module.bias)
    if x.ndim != 4 or not pays("batch_norm, frozen", x, *operands):
        return None
    dtypes, eps = {each.dtype for each in operands}, eps_of(module)
    if len(dtypes) > 1 or any(map(needs_gradient, operands[:2])) or isinstance(eps, Tensor):
        return None
    return functions.batch_norm(x.to(torch.promote_types(x.dtype, *dtypes)), *operands, eps=eps)


def _layer_norm_of_channels(_: Eps, module: Any, x: Tensor) -> Any:
    result = layers.layer_norm(module, x.permute(0, 2, 3, 1)) if x.ndim == 4 else None
    return None if result is None else result.permute(0, 3, 1, 2)


def _layer_norm_in_either_format(eps_of: Eps, module: Any, x: Tensor) -> Any:
    """ConvNeXt and SAM."""
    if module.data_format == "channels_first":
        return _layer_norm_of_channels(eps_of, module, x)
    return layers.layer_norm(module, x)


_FACTOR = "(x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()"
_UNIT = f"(x.float() * {_FACTOR})"
_WEIGHT, _BIAS, _MEAN, _VAR = (
    f"self.{name}.reshape(1, -1, 1, 1)"
    for name in ("weight", "bias", "running_mean", "running_var")
)
_SCALE = f"({_WEIGHT} * ({_VAR} + EPS).rsqrt())"
_LAYER = (
    "torch.nn.functional.layer_norm({}, self.normalized_shape, self.weight, self.bias, self.eps)"
)
_OF_CHANNELS = _LAYER.format("x.permute(0, 2, 3, 1)") + ".permute(0, 3, 1, 2)"
_KNOWN: dict[str, Callable[[Eps, Any, Tensor], Any]] = {
    f"self.weight * {_UNIT}.to(x.dtype)": _rounded_then_scaled,
    f"(self.weight * {_UNIT}).to(x.dtype)": _scaled,
    f"(self.weight.float() * {_UNIT}).to(x.dtype)": _scaled,
    f"((1 + self.weight.float()) * {_UNIT}).to(x.dtype)": _scaled_about_one,
    f"{_UNIT}.to(x.dtype)": _unscaled,
    f"(self.weight.float() * {_UNIT}).to(x.dtype) if self.with_scale "
    f"else {_UNIT}.to(x.dtype)": _scaled_if_asked,
    f"self.weight * (x * {_FACTOR}).to(self.weight.dtype) "
    "if self.weight.dtype in [torch.float16, torch.bfloat16] "
    f"else self.weight * (x * {_FACTOR})": _in_dtype_of_weight,
    f"x * {_SCALE} + ({_BIAS} - {_MEAN} * {_SCALE})": _frozen_batch_norm,
    _OF_CHANNELS: _layer_norm_of_channels,
    f"{_OF_CHANNELS} if self.data_format == 'channels_first' "
    f"else {_LAYER.format('x')}": _layer_norm_in_either_format,
}


@functools.cache
def _fused_for_formula(formula: str) -> Callable[..., Any] | None:
    # eps is an attribute of any name, or a number.
    for eps in sorted(set(re.findall(r"self\.\w+|\b\d+(?:\.\d+)?(?:e-\d+)?", formula))):
        for known, fused in _KNOWN.items():
            if normalized(known.replace("EPS", eps)) == formula:
                return functools.partial(fused, _reader_of(eps))
    return None


def _reader_of(eps: str) -> Eps:
    if eps.startswith("self."):
        return attrgetter(eps.removeprefix("self."))
    value = float(eps)
    return lambda _: value


def fused_for(module: nn.Module) -> Callable[..., Any] | None:
    """What computes the module's forward on our kernels, if its code is a known formula."""
    formula = formula_of(module)
    return None if formula is None else _fused_for_formula(formula)
