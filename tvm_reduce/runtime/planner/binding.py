"""Check a call's arrays, lay out its new results, and put them all into one box."""

import cython
from cython import address, bint, cast, cfunc, declare, nogil, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import llabs
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    MOST_DIMS,
    NO_DATA,
    Array,
    Axis,
    Box,
    Mapping,
    Operand,
    Plan,
    View,
)

if not cython.compiled:
    from .boxes import new_arrays, new_axes
    from .forms import line_up_axes, map_role, size_along
    from .memory import refuse, take_numbers
    from .messages import say, say_dtype, say_of, say_shape
    from .numbers import bit, has, is_float, itemsize_of


@cfunc
@nogil
def real_dtype(dtype: cython.int) -> cython.int:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if is_float(dtype) and dtype != FLOAT64 else FLOAT64


@cfunc
@nogil
def working_dtype(dtype: cython.int, result: Operand, out: cython.int) -> cython.int:
    """What x is read as, so that a float `out` gets its own accuracy and is rounded once."""
    out %= DTYPES
    if result.is_index or not is_float(out) or out == result.dtype:
        return dtype
    if result.dtype >= FLOAT32 and result.dtype > out:
        return dtype
    return max(real_dtype(dtype), real_dtype(out))


@cfunc
@nogil
def start_box(plan: pointer[Plan], count: cython.int) -> cython.void:
    """The call's axes, with their flat indices, and room for its arrays."""
    call, rank = plan.call, line_up_axes(plan)
    reduced = ~plan.spanned if plan.signature.across else plan.along
    plan.box = Box(rank, count, new_axes(plan, rank), new_arrays(plan, count), 0)
    plan.size = plan.elements = 1
    span: cython.double = 1
    for at in range(rank - 1, -1, -1):
        axis = Axis(size_along(plan, at), has(reduced, at), 0, take_numbers(plan, count))
        plan.elements *= axis.size
        if axis.reduced:
            axis.position = plan.size
            plan.size *= call.whole_shape[at] if call.whole_shape else axis.size
            plan.box.origin += call.corner[at] * axis.position if call.whole_shape else 0
        plan.box.axes[at] = axis
        span *= max(1, axis.size)
    if span > 2.0**56:  # Only a broadcast array can be so large, and the sums below would overflow.
        say(call, "x has too many elements")
        refuse(plan, "ValueError")


@cfunc
@nogil
def attach(plan: pointer[Plan], array: cython.int, mapping: pointer[Mapping]) -> cython.void:
    box, view = plan.box, plan.call.views + array
    box.arrays[array] = Array(array, view.dtype, 0)
    for at in range(box.rank):
        dim, stride = mapping.dims[at], cast(int64_t, 0)
        if dim >= 0 and box.axes[at].size > 1:
            stride = view.strides[dim] * view.unit
            if at + 1 < box.rank and mapping.dims[at + 1] == dim:
                stride *= box.axes[at + 1].size
        box.axes[at].strides[array] = stride


@cfunc
@nogil
def attach_broadcast(box: Box, index: cython.int, array: Array) -> cython.void:
    box.arrays[index] = array
    for at in range(box.rank):
        box.axes[at].strides[index] = 0


@cfunc
@nogil
def constant(
    plan: pointer[Plan], place: cython.int, dtype: cython.int, value: cython.double
) -> Array:
    """A float that the plan holds itself. Its slot follows those of the call's arrays."""
    if dtype == FLOAT32:
        cast(cython.p_float, plan.constants + place)[0] = value
    else:
        plan.constants[place] = value
    return Array(plan.box.count, dtype, 8 * place)


@cfunc
@nogil
def check_shape(plan: pointer[Plan], array: cython.int, mapping: pointer[Mapping]) -> cython.void:
    call, view = plan.call, plan.call.views + array
    fits: bint = view.ndim == mapping.ndim
    for dim in range(mapping.ndim):
        fits = fits and view.shape[dim] == mapping.shape[dim]
    if not fits:
        say_of(call, plan.signature.operands[array].name, " must have shape ")
        say_shape(call, mapping.shape, mapping.ndim)
        say(call, ", not ")
        say_shape(call, view.shape, view.ndim)
        refuse(plan, "ValueError")


@cfunc
@nogil
def bind_broadcast(plan: pointer[Plan], array: cython.int) -> cython.void:
    """Its last axes line up with those of x."""
    call, box, view, x = plan.call, plan.box, plan.call.views + array, plan.call.views
    attach_broadcast(box, array, Array(array, view.dtype, 0))
    missing = x.ndim - view.ndim
    fits: bint = missing >= 0
    for dim in range(view.ndim if fits else 0):
        fits = fits and view.shape[dim] in (1, x.shape[missing + dim])
        if view.shape[dim] > 1:
            box.axes[missing + dim].strides[array] = view.strides[dim] * view.unit
    if not fits:
        say_of(call, plan.signature.operands[array].name, " of shape ")
        say_shape(call, view.shape, view.ndim)
        say(call, " does not broadcast to x's shape, ")
        say_shape(call, x.shape, x.ndim)
        refuse(plan, "ValueError")


@cfunc
@nogil
def bind_input(plan: pointer[Plan], array: cython.int, mapping: pointer[Mapping]) -> cython.void:
    call, operand, dtype = plan.call, plan.signature.operands + array, plan.call.views[array].dtype
    if dtype == NO_DATA and operand.has_stand_in:
        attach_broadcast(plan.box, array, constant(plan, array, operand.dtype, operand.stand_in))
        return
    if dtype == NO_DATA:
        say_of(call, operand.name, " must be an array, not None")
        refuse(plan, "TypeError")
    if operand.broadcasts:
        if operand.dtype == BOOL and dtype != BOOL:
            say_of(call, operand.name, " must have dtype bool, not ")
            say_dtype(call, dtype)
            refuse(plan, "TypeError")
        bind_broadcast(plan, array)
        return
    if array:
        check_shape(plan, array, mapping)
    if operand.is_index and (is_float(dtype) or dtype == BOOL):
        say_of(call, operand.name, " must hold integer class indices, not ")
        say_dtype(call, dtype)
        refuse(plan, "TypeError")
    attach(plan, array, mapping)


@cfunc
@nogil
def check_holds(
    plan: pointer[Plan], operand: pointer[Operand], dtype: cython.int, is_given: bint
) -> cython.void:
    """`dtype` is that of a result that `is_given`, or else the one that the call asks for."""
    if dtype != operand.dtype if operand.is_index else dtype // 4 < operand.dtype // 4:
        if is_given:
            say_of(plan.call, operand.name, " has dtype ")
        else:
            say(plan.call, "dtype is ")
        say_dtype(plan.call, dtype)
        say(plan.call, ", which cannot hold a result of ")
        say_dtype(plan.call, operand.dtype)
        refuse(plan, "TypeError")


@cfunc
@nogil
def check_destination(plan: pointer[Plan], array: cython.int) -> cython.void:
    call, operand, view = plan.call, plan.signature.operands + array, plan.call.views + array
    check_holds(plan, operand, view.dtype % DTYPES, True)
    is_broadcast: bint = False
    is_empty: bint = False
    for dim in range(view.ndim):
        is_broadcast |= view.shape[dim] > 1 and not view.strides[dim]
        is_empty |= not view.shape[dim]
    if is_broadcast and not is_empty:
        say_of(call, operand.name, " is broadcast, so its elements share memory")
        refuse(plan, "ValueError")


@cfunc
@nogil
def order_dims(box: Box, mapping: pointer[Mapping], order: pointer[cython.int]) -> cython.void:
    """From outermost to innermost in x. Where x is broadcast, a dimension keeps its place."""
    steps = declare(int64_t[MOST_DIMS])
    for dim in range(mapping.ndim):
        order[dim], steps[dim] = dim, 0
    if mapping.ndim < 2:
        return
    for at in range(box.rank):
        if mapping.dims[at] >= 0 and box.axes[at].strides[0]:
            steps[mapping.dims[at]] = llabs(box.axes[at].strides[0])
    for place in range(1, mapping.ndim):
        later = place
        for earlier in range(place - 1, -1, -1):
            if 0 < steps[order[earlier]] < steps[order[later]]:
                order[earlier], order[later] = order[later], order[earlier]
                later = earlier


@cfunc
@nogil
def lay_out(
    plan: pointer[Plan], view: pointer[View], dtype: cython.int, mapping: pointer[Mapping]
) -> cython.void:
    """A new array, dense in x's memory order. The caller allocates it."""
    order, ndim = declare(cython.int[MOST_DIMS]), mapping.ndim
    shape, strides = take_numbers(plan, ndim), take_numbers(plan, ndim)
    view[0] = View(cython.NULL, dtype, ndim, shape, strides, itemsize_of(dtype))
    order_dims(plan.box, mapping, order)
    stride: int64_t = 1
    for place in range(ndim - 1, -1, -1):
        dim = order[place]
        shape[dim], strides[dim] = mapping.shape[dim], stride
        stride *= max(1, shape[dim])


@cfunc
@nogil
def bind_result(plan: pointer[Plan], array: cython.int, mapping: pointer[Mapping]) -> cython.void:
    call, operand = plan.call, plan.signature.operands + array
    if operand.replaces:
        call.views[array] = call.views[operand.replaces]
        call.given |= bit(array)
    is_terms: bint = array >= plan.signature.inputs + plan.signature.results
    is_typed: bint = plan.result_dtype >= 0 and not is_terms
    if is_typed:
        check_holds(plan, operand, plan.result_dtype, False)
    if is_terms or not (call.is_allocated or has(call.given, array)):
        lay_out(plan, call.views + array, plan.result_dtype if is_typed else operand.dtype, mapping)
    elif call.views[array].dtype == NO_DATA:
        attach_broadcast(plan.box, array, Array(array, NO_DATA, 0))
        return
    else:
        check_shape(plan, array, mapping)
        check_destination(plan, array)
    attach(plan, array, mapping)


@cfunc
@nogil
def bind_arrays(plan: pointer[Plan]) -> cython.void:
    """Fill `plan.box` with the inputs, the results and any outputs that a total adds up."""
    signature, mapping = plan.signature, declare(Mapping)
    arrays = signature.inputs + signature.results
    start_box(plan, arrays + signature.totals)
    role = -1
    for array in range(plan.box.count):
        if signature.operands[array].role != role or signature.totals:
            role = signature.operands[array].role
            map_role(plan, role, address(mapping))
        if array < signature.inputs:
            bind_input(plan, array, address(mapping))
            continue
        if signature.totals and array < arrays:
            mapping.ndim = 0
            for at in range(plan.box.rank):
                mapping.dims[at] = -1
        bind_result(plan, array, address(mapping))
    for array in range(arrays, plan.box.count):
        plan.box.arrays[array].dtype |= NO_DATA
