"""How each kind of public function lines up its arrays and axes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Shape = tuple[int, ...]
Form = tuple[str, Any, Any, type]
"""A key of FORMS, the axis argument, one more option, and the axis's type: True is not axis 1."""


class Binding(NamedTuple):
    shape: Shape  # x's own, unless an axis is split
    axes: tuple[int, ...]  # the reduced ones
    parameter_shape: Shape  # as users pass them
    parameter_view: Shape  # as they broadcast against `shape`
    result_shape: Shape  # of per-output results

    @property
    def output_view(self) -> Shape:
        return _only(self.shape, self.axes, keep=False)

    def check(self, parameters: Mapping[str, Any]) -> None:
        for name, parameter in parameters.items():
            if parameter is not None and tuple(parameter.shape) != self.parameter_shape:
                raise ValueError(f"{name} must have shape {self.parameter_shape}, not {tuple(parameter.shape)}")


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
    return Binding(shape, axes, tuple(shape[i] for i in axes), _only(shape, axes), result)


def classes(shape: Shape, axis: Any, _: Any) -> Binding:
    """Reduce one axis. The parameter has one entry per output."""
    binding = along(shape, _one_axis(axis, len(shape), "axis"), False)
    return binding._replace(parameter_shape=binding.result_shape, parameter_view=binding.output_view)


def channels(shape: Shape, axis: Any, _: Any) -> Binding:
    """Reduce all but one axis. Parameters have one entry per channel."""
    channel = _one_axis(axis, len(shape), "channel_axis")
    axes = tuple(i for i in range(len(shape)) if i != channel)
    return Binding(shape, axes, (shape[channel],), _only(shape, (channel,)), (shape[channel],))


def groups(shape: Shape, axis: Any, num_groups: Any) -> Binding:
    """Split the channels into groups, and reduce all but the groups and the batch."""
    channel, count = _one_axis(axis, len(shape), "channel_axis"), operator.index(num_groups)
    if count < 1 or shape[channel] % count:
        raise ValueError(f"num_groups must divide the {shape[channel]} channels, but is {count}")
    if channel == 0 and len(shape) > 1:
        raise ValueError("channel_axis cannot be 0, which is the batch axis")
    split = (*shape[:channel], count, shape[channel] // count, *shape[channel + 1 :])
    axes = tuple(i for i in range(1, len(split)) if i != channel)
    view = _only(split, (channel, channel + 1))
    return Binding(split, axes, (shape[channel],), view, _only(split, axes, keep=False))


FORMS: dict[str, Callable[[Shape, Any, Any], Binding]] = {
    form.__name__: form for form in (along, classes, channels, groups)
}


def bind(form: Form, shape: Shape) -> Binding:
    return FORMS[form[0]](tuple(shape), form[1], form[2])
