"""The backward kernels beside PyTorch's gradients in float64.

A gradient is a sum of terms that may cancel. Like `sum`, it is judged relative to their sizes.
"""

import numpy as np
import torch
from exact import EPS, axes_of, class_axis, in_groups, within_channels
from expectation import assert_close
from table import TABLE
from torch.nn import functional
from views import as_tensor, random_view

NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm training")
FROM_SHARES = ("softmax", "log_softmax", "logsumexp")


def _wide(array):
    return torch.from_numpy(np.array(array, "float64", order="C"))


def _sum(x, axes):
    return x.sum(axes, keepdim=True) if axes else x


def _mean(x, axes):
    return x.mean(axes, keepdim=True) if axes else x


def _exponentials(name, x, axes):
    """The result, and a function from the upstream gradient's size to that of x's terms."""
    shifted = x - (x.detach().amax(axes, keepdim=True) if axes else x.detach())
    total = _sum(shifted.exp(), axes)
    logs = shifted - total.log()
    shares = logs.detach().exp()
    if name == "softmax":
        return logs.exp(), lambda size: shares * (size + _sum(shares * size, axes))
    if name == "log_softmax":
        # Backward starts from the forward result, whose error is relative to max(1, |y|).
        reach = torch.where(shares > 0, shares * logs.detach().abs().clamp(min=1), 0)
        return logs, lambda size: size + reach * _sum(size, axes)
    result = x.logsumexp(axes) if axes else x + 0
    return result, lambda size: shares * size.reshape(total.shape)


def _selected_exponentials(name, x, axes, where):
    """What is left out neither gets a gradient nor passes one on."""
    nothing_left = _sum(where, axes) == 0
    result, size_of = _exponentials(
        name, x.where(where, torch.where(nothing_left, 0, -np.inf)), axes
    )
    if name == "logsumexp":
        return result, lambda size: size_of(size) * where
    return result.where(where, 0), lambda size: size_of(size * where) * where


def _standardized(x, axes, centred):
    """The standardised x, and the factor that it took.

    As rows, since PyTorch's sums over several axes drift by more than the bound for float64.
    """
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = x.movedim(axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], -1).contiguous()
    if centred:
        rows = rows - _mean(rows.detach(), (-1,))
        rows = rows - _mean(rows, (-1,))
    factor = (_mean(rows * rows, (-1,)) + EPS).rsqrt().expand_as(rows)
    plain, factor = (
        own.reshape(moved.shape).movedim(last, axes) for own in (rows * factor, factor)
    )
    return plain, factor.detach()


class Gradients:
    """A forward and a backward call, and what the latter should give."""

    out = None

    def __init__(self, case, arguments):
        self.case, self.arguments, self.entry = case, arguments, TABLE[case.name]
        given = {"x": arguments.x, **arguments.operands}
        self.names = [name for name in ("x", "weight", "bias") if given.get(name) is not None]
        self.where = np.broadcast_to(given.get("where", True), case.shape)
        self._keep_gradients_defined()
        self.leaves = {name: _wide(given[name]).requires_grad_() for name in self.names}
        reference = self._norm if case.name in NORMS else self._logits
        result, sizes = reference(self.leaves["x"])
        rng, dtype = arguments.rng, case.x.dtype
        view = random_view(rng, result.ndim, dtype, for_tensor=True)
        self.upstream = arguments.placed(view, np.asarray(rng.standard_normal(result.shape), dtype))
        upstream = _wide(self.upstream)
        self.exact = torch.autograd.grad(result, list(self.leaves.values()), upstream)
        self.sizes = sizes(upstream.abs(), self.exact)

    def _keep_gradients_defined(self):
        """Masks are only for logits, and must leave something in every row."""
        x, case = self.arguments.x, self.case
        unmask = np.isneginf(x.astype("float32"))
        if case.name not in NORMS:
            axes = class_axis(x, case.axis) if case.name == "cross_entropy" else case.axis
            unmask &= (unmask | ~self.where).all(axes, keepdims=True)
        x[unmask] = 1

    def _logits(self, x):
        case = self.case
        if case.name != "cross_entropy":
            axes, where = tuple(map(int, axes_of(x, case.axis))), _wide(self.where).bool()
            result, size_of = _selected_exponentials(case.name, x, axes, where)
            return result, lambda size, _: [size_of(size)]
        target = _wide(self.arguments.operands["target"]).long()
        rows = x.movedim(int(class_axis(x, case.axis)), -1)
        result = functional.cross_entropy(
            rows.reshape(-1, rows.shape[-1]), target.ravel(), **case.options
        )
        result = result.reshape(target.shape) if result.ndim else result
        # Nothing need cancel here, but PyTorch's own `softmax - 1` is only good to 1e-15.
        slip = 1e-15 / (1e-13 if case.x.dtype == "float64" else 1e-5)
        return result, lambda size, exact: [exact[0].abs() + slip * size.max()]

    def _norm(self, x):
        case, split, axes = self.case, x, axes_of(x, self.case.axis)
        if case.name == "group_norm":
            split, axes = in_groups(x, case.axis, **case.options)
        elif case.name == "batch_norm training":
            axes = within_channels(x, case.axis)
        axes = tuple(map(int, axes))
        plain, factor = _standardized(split, axes, centred=case.name != "rms_norm")
        parameters = {
            name: self.entry.lined_up(x, case.axis, self.leaves[name]) for name in self.names[1:]
        }
        weight = parameters.get("weight", x.new_ones(()))
        reach = plain.detach().abs().clamp(min=1)

        def sizes(size, _):
            weighted = (size * weight.detach().abs()).reshape(split.shape)
            own = (weighted + reach * _mean(weighted * reach, axes)) * factor
            terms = {"weight": size * reach.reshape(x.shape), "bias": size}
            summed = (terms[name].sum_to_size(each.shape) for name, each in parameters.items())
            return [own, *summed]

        return plain.reshape(x.shape) * weight + parameters.get("bias", 0), sizes

    def compute(self):
        case, arrays = self.case, {"x": self.arguments.x, **self.arguments.operands}
        tensors = {name: each if each is None else as_tensor(each) for name, each in arrays.items()}
        leaves = [tensors[name].requires_grad_() for name in self.names]
        result = self.entry.call(tensors.pop("x"), case.axis, **tensors, **case.options)
        return torch.autograd.grad(result, leaves, as_tensor(self.upstream))

    def judge(self, results):
        case = self.case
        for name, found, exact, size in zip(self.names, results, self.exact, self.sizes):
            assert found.dtype == (case.x if name == "x" else case.operands[name]).dtype
            if found.dtype == "float64" and case.x.dtype != "float64":
                found = found.astype("float32")  # Parameters are read in the type of the work.
            size = size.reshape(exact.shape).numpy()
            if found.itemsize == 2 and case.name in FROM_SHARES:
                # Backward starts from shares that were rounded to a half type, some to subnormals.
                info = torch.finfo(getattr(torch, case.x.dtype))
                largest = float(_wide(self.upstream).abs().max())
                size = size + (size + info.tiny * largest) * info.eps / 1e-5
            assert_close(found, exact.numpy(), size, slack=1 if case.name in NORMS else 2)
