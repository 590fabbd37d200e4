"""What the tests of `enable` share."""

from contextlib import contextmanager
from unittest import mock

import torch

from tvm_reduce.torch import enable
from tvm_reduce.torch.aten import layers
from tvm_reduce.torch.aten.replacements import REPLACEMENTS, Replacement
from tvm_reduce.torch.aten.rms_routing import register_backward

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
TOLERANCE = dict(zip(FLOATS, (4e-6, 1e-12, 2**-9, 2**-6)))
"""Of the largest value. In float64 it must cover the error of stock, which is the reference too."""
_ran = set()


def _watched(name, ours):
    def watched(*arguments, **keywords):
        results = ours(*arguments, **keywords)
        if results is not None:
            _ran.add(name)
        return results

    return watched


@contextmanager
def watching(least=None):
    """Enables, and gives the set of the operators that our kernels have served."""
    lowered = dict.fromkeys(FLOATS, least) if least else {}
    watched = {
        name: Replacement(_watched(name, each.ours), each.least | lowered)
        for name, each in REPLACEMENTS.items()
    }
    _ran.clear()
    register_backward()._destroy()  # An earlier, unwatched kernel would stay otherwise.
    register_backward.cache_clear()
    inference = mock.patch.object(layers, "LEAST_IN_INFERENCE", least or layers.LEAST_IN_INFERENCE)
    with mock.patch.dict(REPLACEMENTS, watched), inference, enable():
        yield _ran


def ours_at_any_size():
    return watching(least=1)


def assert_same(ours, stock, exact, label=""):
    """In all but rounding. A result may differ from stock's only by being as near the exact one."""
    for own, theirs, best in zip(ours, stock, exact, strict=True):
        if theirs is None:
            assert own is None, label
            continue
        layouts = [(each.dtype, each.shape, each.stride()) for each in (own, theirs)]
        assert layouts[0] == layouts[1], label
        if not own.is_floating_point() or not own.numel():
            assert torch.equal(own, theirs), label
            continue
        tolerance = max(TOLERANCE.get(each.dtype, 0) for each in (ours[0], own))
        own, theirs, best = (each.detach().double() for each in (own, theirs, best))
        scale, stock_error = (
            each.nan_to_num(0, 0, 0).abs().max() for each in (best, theirs - best)
        )
        allowed = float(2 * stock_error + tolerance * scale.clamp(min=1))
        is_near = [own.isclose(each, 0, allowed, equal_nan=True) for each in (theirs, best)]
        is_right = is_near[1] & own.isfinite() | is_near[0] & ~(theirs - best).isfinite()
        assert is_right.all(), (label, own, theirs, best)
