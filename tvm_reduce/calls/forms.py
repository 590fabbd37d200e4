"""How each kind of public function lines up its arrays and axes."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..maths.declare import Role

Shape = tuple[int, ...]
Form = tuple[str, Any, Any, type]
"""A key of FORMS (perhaps after "across_"), the axis argument, one more option, and the axis's
type, so that a cache does not take 1.0 or True for axis 1."""


class Binding(NamedTuple):
    shape: Shape  # x's own, unless an axis is split
    axes: tuple[int, ...]  # the reduced ones
    result_shape: Shape  # of arrays with one number per output
    parameter_axes: tuple[int, ...]
    parameter_shape: Shape

    def shape_of(self, role: Role) -> Shape:
        """The shape in which users pass a small array."""
        return self.result_shape if role is Role.OUTPUT else self.parameter_shape

    def view_of(self, role: Role) -> Shape:
        """The shape in which an array broadcasts against `shape`."""
        if role is Role.OUTPUT:
            return _only(self.shape, self.axes, keep=False)
        return self.shape if role is Role.ELEMENT else _only(self.shape, self.parameter_axes)

    def check(self, name: str, role: Role, shape: Shape) -> None:
        if role is not Role.ELEMENT and tuple(shape) != self.shape_of(role):
            raise ValueError(f"{name} must have shape {self.shape_of(role)}, not {tuple(shape)}")

    def across(self) -> "Binding":
        """Outputs and parameters change places, as they do in the parameters' gradients."""

        def others(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(axis for axis in range(len(self.shape)) if axis not in axes)

        return Binding(
            self.shape,
            others(self.parameter_axes),
            self.parameter_shape,
            others(self.axes),
            self.result_shape,
        )


def _only(shape: Shape, axes: tuple[int, ...], keep: bool = True) -> Shape:
    return tuple(size if (axis in axes) == keep else 1 for axis, size in enumerate(shape))


def axes_of(axis: Any, ndim: int, name: str = "axis") -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, tuple) else (axis,)
    if any(isinstance(each, bool | np.bool_) or not hasattr(each, "__index__") for each in given):
        raise TypeError(f"{name} must be None, an int or a tuple of ints, not {axis!r}")
    if ndim == 0 and axis in (0, -1):
        return ()
    return tuple(sorted(normalize_axis_tuple(given, ndim, name)))


def _one_axis(axis: Any, ndim: int, name: str) -> int:
    if axis is None or isinstance(axis, tuple):
        raise TypeError(f"{name} must be an int, not {axis!r}")
    if not ndim:
        raise np.exceptions.AxisError(axis, ndim, name)
    return axes_of(axis, ndim, name)[0]


def along(shape: Shape, axis: Any, keepdims: Any) -> Binding:
    """Reduce `axis`. Parameters span it."""
    axes = axes_of(axis, len(shape))
    kept = tuple(size for i, size in enumerate(shape) if i not in axes)
    result = _only(shape, axes, keep=False) if keepdims else kept
    return Binding(shape, axes, result, axes, tuple(shape[i] for i in axes))


def classes(shape: Shape, axis: Any, _: Any) -> Binding:
    """Reduce exactly one axis."""
    return along(shape, _one_axis(axis, len(shape), "axis"), False)


def channels(shape: Shape, axis: Any, _: Any) -> Binding:
    """Reduce all but one axis. Parameters have one entry per channel."""
    channel = _one_axis(axis, len(shape), "channel_axis")
    axes = tuple(i for i in range(len(shape)) if i != channel)
    return Binding(shape, axes, (shape[channel],), (channel,), (shape[channel],))


def groups(shape: Shape, axis: Any, num_groups: Any) -> Binding:
    """Split the channels into groups, and reduce all but the groups and the batch."""
    channel, count = _one_axis(axis, len(shape), "channel_axis"), operator.index(num_groups)
    if count < 1 or shape[channel] % count:
        raise ValueError(f"num_groups must divide the {shape[channel]} channels, but is {count}")
    if channel == 0 and len(shape) > 1:
        raise ValueError("channel_axis cannot be 0, which is the batch axis")
    split = (*shape[:channel], count, shape[channel] // count, *shape[channel + 1 :])
    axes = tuple(i for i in range(1, len(split)) if i != channel)
    return Binding(
        split, axes, _only(split, axes, keep=False), (channel, channel + 1), (shape[channel],)
    )


FORMS: dict[str, Callable[[Shape, Any, Any], Binding]] = {
    form.__name__: form for form in (along, classes, channels, groups)
}


def bind(form: Form, shape: Shape) -> Binding:
    name = form[0].removeprefix("across_")
    binding = FORMS[name](tuple(shape), form[1], form[2])
    return binding if name == form[0] else binding.across()
