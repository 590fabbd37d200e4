"""How each form of call lines up its axes: which are reduced, and which the parameters have."""

import cython
from cython import bint, cfunc, nogil, pointer
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    ALONG,
    CHANNELS,
    CLASSES,
    ELEMENT,
    MOST_AXES,
    OUTPUT,
    Call,
    Mapping,
    Plan,
)

if not cython.compiled:
    from .cuts import outermost
    from .memory import refuse
    from .messages import say, say_number, say_of
    from .numbers import bit, first_bits, has


@cfunc
@nogil
def name_of_axis(call: pointer[Call]) -> cython.p_const_char:
    if call.form >= CHANNELS:
        return "channel_axis"
    return "axis"


@cfunc
@nogil
def chosen_axes(plan: pointer[Plan], ndim: cython.int) -> uint64_t:
    """Those that the caller named."""
    call = plan.call
    if call.form != ALONG and (call.axis_count < 0 or call.axis_is_tuple):
        say_of(call, name_of_axis(call), " must be an int")
        refuse(plan, "TypeError")
    if call.axis_count < 0:
        return first_bits(ndim)
    if not ndim and call.form == ALONG and not call.axis_is_tuple and -1 <= call.axes[0] <= 0:
        return 0  # As NumPy and PyTorch allow.
    axes: uint64_t = 0
    for axis in call.axes[: call.axis_count]:
        if not -ndim <= axis < ndim:
            say_of(call, name_of_axis(call), " ")
            say_number(call, axis, " is out of bounds for array of dimension ")
            say_number(call, ndim, "")
            refuse(plan, "AxisError")
        own = axis + ndim if axis < 0 else axis
        if has(axes, own):
            say(call, "repeated axis in `axis` argument")
            refuse(plan, "ValueError")
        axes |= bit(own)
    return axes


@cfunc
@nogil
def check_groups(plan: pointer[Plan], channel: cython.int) -> cython.void:
    call, x = plan.call, plan.call.views[0]
    if call.option < 1 or x.shape[channel] % call.option:
        say(call, "num_groups must divide the ")
        say_number(call, x.shape[channel], " channels, but is ")
        say_number(call, call.option, "")
        refuse(plan, "ValueError")
    if channel == 0 and x.ndim > 1:
        say(call, "channel_axis cannot be 0, which is the batch axis")
        refuse(plan, "ValueError")
    if x.ndim == MOST_AXES:
        say(call, "x has too many dimensions to split its channels")
        refuse(plan, "ValueError")


@cfunc
@nogil
def line_up_axes(plan: pointer[Plan]) -> cython.int:
    """Returns their number. Groups split the channel axis in two, and keep the batch apart."""
    ndim, form = plan.call.views[0].ndim, plan.call.form
    chosen = chosen_axes(plan, ndim)
    plan.along, plan.spanned, plan.channel = chosen, chosen, -1
    if form == CHANNELS:
        plan.along = first_bits(ndim) & ~chosen
    if form in (ALONG, CLASSES, CHANNELS):
        return ndim
    plan.channel = outermost(chosen)
    check_groups(plan, plan.channel)
    plan.along, plan.spanned = first_bits(ndim + 1) & ~(chosen | 1), chosen | chosen << 1
    return ndim + 1


@cfunc
@nogil
def size_along(plan: pointer[Plan], at: cython.int) -> int64_t:
    shape, channel = plan.call.views[0].shape, plan.channel
    if channel < 0 or at < channel:
        return shape[at]
    if at > channel + 1:
        return shape[at - 1]
    return plan.call.option if at == channel else shape[channel] // plan.call.option


@cfunc
@nogil
def map_role(plan: pointer[Plan], role: cython.int, mapping: pointer[Mapping]) -> cython.void:
    """How users see the arrays of one role."""
    box, own = plan.box, first_bits(plan.box.rank)
    keeps_dims: bint = False
    per_output: bint = role != ELEMENT and (role == OUTPUT) != plan.signature.across
    if per_output:
        own &= ~plan.along
        keeps_dims = plan.channel >= 0 or (plan.call.form == ALONG and plan.call.option)
    elif role != ELEMENT:
        own = plan.spanned
    mapping.ndim = 0
    for at in range(box.rank):
        if at == plan.channel + 1 and plan.channel >= 0 and not per_output:
            mapping.shape[mapping.ndim - 1] *= box.axes[at].size
        elif has(own, at) or keeps_dims:
            mapping.shape[mapping.ndim] = box.axes[at].size if has(own, at) else 1
            mapping.ndim += 1
        mapping.dims[at] = mapping.ndim - 1 if has(own, at) else -1
