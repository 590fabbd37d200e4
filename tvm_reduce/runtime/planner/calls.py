"""Plan a whole call."""

import cython
from cython import address, bint, cast, cfunc, declare, nogil, pointer
from cython.cimports.libc.setjmp import setjmp
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    CHECK,
    DTYPES,
    ELEMENT,
    FLOAT64,
    INT64,
    MOST_ARRAYS,
    NO_DATA,
    PARAMETER,
    Array,
    Axis,
    Box,
    Frame,
    Plan,
    Signature,
    Stage,
    View,
)

if not cython.compiled:
    from .binding import attach_broadcast, bind_arrays, constant, start_box
    from .boxes import copied, extent, kept_axes, restricted, varying_axes
    from .cuts import outermost
    from .frames import fit
    from .memory import refuse, scratch_array, take_numbers
    from .messages import say, say_of
    from .numbers import bit, has, is_float, itemsize_of
    from .planning import linked, plan_linked, plan_stage, plan_through_copies, tidy
    from .steps import add_step, copy


@cfunc
@nogil
def find_bounds(view: pointer[View], bounds: cython.pp_char) -> cython.void:
    """Where its bytes start and end."""
    bounds[0], bounds[1] = view.data, view.data + itemsize_of(view.dtype)
    for dim in range(view.ndim):
        far = (view.shape[dim] - 1) * view.strides[dim] * view.unit
        bounds[far > 0] += far


@cfunc
@nogil
def is_in_place(plan: pointer[Plan], result: cython.int, array: cython.int) -> bint:
    """Whether each element of the input is last read just before its own result is written."""
    operand, first, second = (
        plan.signature.operands + result,
        plan.call.views + result,
        plan.call.views + array,
    )
    if operand.replaces:
        return array == operand.replaces
    alike: bint = array == 0 and operand.role == ELEMENT and (first.data == second.data)
    for axis in plan.box.axes[: plan.box.rank]:
        alike = alike and axis.strides[result] == axis.strides[array]
    return alike and itemsize_of(first.dtype) == itemsize_of(second.dtype)


@cfunc
@nogil
def overlapping_results(plan: pointer[Plan]) -> uint32_t:
    """Those that could be written over an input that is still needed."""
    views, found = plan.call.views, cast(uint32_t, 0)
    written, read = declare(cython.p_char[2]), declare(cython.p_char[2])
    for result in range(plan.box.count):
        if has(plan.call.given, result) and views[result].dtype != NO_DATA:
            find_bounds(views + result, written)
            for array in range(plan.signature.inputs):
                if views[array].dtype != NO_DATA and not is_in_place(plan, result, array):
                    find_bounds(views + array, read)
                    found |= bit(result) if written[0] < read[1] and read[0] < written[1] else 0
    return found


@cfunc
@nogil
def initial_of(plan: pointer[Plan], array: cython.int) -> Array:
    """As a constant of the plan, from the halves of its bits."""
    high, low = cast(int64_t, plan.call.scalars[0]), cast(int64_t, plan.call.scalars[1])
    bits: int64_t = (high << 32) + low
    memcpy(plan.constants + array, address(bits), 8)
    dtype = FLOAT64 if is_float(plan.signature.operands[array].dtype) else INT64
    return Array(plan.box.count, dtype, 8 * array)


@cfunc
@nogil
def plan_fill(plan: pointer[Plan], array: cython.int, value: cython.double) -> cython.void:
    box, own = copied(plan, plan.box, 2), plan.box.count
    has_initial: bint = plan.signature.has_initial
    attach_broadcast(
        box, own, initial_of(plan, array) if has_initial else constant(plan, array, FLOAT64, value)
    )
    attach_broadcast(box, own + 1, scratch_array(plan, box.arrays[array].dtype % DTYPES, 1))
    copy(plan, box, own, own + 1, 0)
    copy(plan, box, own + 1, array, varying_axes(box, array))


@cfunc
@nogil
def plan_empty(plan: pointer[Plan]) -> cython.void:
    """x has no elements, but there may still be outputs."""
    signature, box = plan.signature, plan.box
    if not plan.size and (signature.totals or not signature.has_empty):
        say_of(plan.call, "x has no elements along the reduced axes, and ", signature.name)
        say(plan.call, " has no identity")
        refuse(plan, "ValueError")
    values: cython.p_double = signature.empty[1 if plan.call.scalars[0] < 0 else 0]
    for array in range(signature.inputs, signature.inputs + signature.results):
        operand = signature.operands + array
        axes = (
            plan.spanned if operand.role == PARAMETER else 0 if signature.totals else kept_axes(box)
        )
        if operand.role != ELEMENT and not operand.replaces and extent(box, axes):
            plan_fill(plan, array, values[array - signature.inputs])


@cfunc
@nogil
def across_outputs(plan: pointer[Plan], box: Box) -> Box:
    """Without the reduced axes, and with the others reduced instead."""
    own = restricted(plan, box, kept_axes(box))
    for at in range(own.rank):
        own.axes[at].reduced = True
    return own


@cfunc
@nogil
def plan_guard(plan: pointer[Plan], stages: pointer[Stage]) -> cython.void:
    """Stop the call, before it writes anything, if the guard counts an invalid index."""
    link, mark = address(plan.signature.guard), plan.used
    guard, box = stages + link.distance, linked(plan, stages, link, across_outputs(plan, plan.box))
    for array in range(guard.inputs, guard.arrays):
        attach_broadcast(box, array, scratch_array(plan, guard.dtypes[array], 1))
    plan_stage(plan, guard, box, True)
    box.arrays += guard.inputs
    add_step(plan, CHECK, box)
    plan.used = mark


@cfunc
@nogil
def plan_total(plan: pointer[Plan], stages: pointer[Stage]) -> cython.void:
    classes = plan.box.axes[outermost(plan.along)]
    plan.classes = Axis(classes.size, True, 1, take_numbers(plan, MOST_ARRAYS))
    for array in range(MOST_ARRAYS):
        plan.classes.strides[array] = classes.strides[array] if array < plan.signature.inputs else 0
    plan_linked(plan, stages, address(plan.signature.first), across_outputs(plan, plan.box))


@cfunc
@nogil
def set_budget(plan: pointer[Plan], size: int64_t) -> cython.void:
    plan.out_of_cache = size * plan.signature.element_bytes > plan.limits.cache_bytes
    plan.budget = plan.limits.spare_bytes + size * itemsize_of(plan.call.views[0].dtype) // 128


@cfunc
@nogil
def plan_work(plan: pointer[Plan], stages: pointer[Stage]) -> cython.void:
    signature, size = plan.signature, plan.elements
    frame = declare(Frame)
    plan.limits = address(stages.limits)
    plan.most_slots = plan.used.slots = plan.box.count + 1
    set_budget(plan, size)
    if not size:
        plan_empty(plan)
        return
    if plan.size < signature.fewest:
        say(plan.call, "x must have more than one value per channel in training")
        refuse(plan, "ValueError")
    if signature.guard.distance:
        plan_guard(plan, stages)
    if signature.totals:
        plan_total(plan, stages)
    elif plan.call.given and (overlapping := overlapping_results(plan)):
        fit(plan, stages, tidy(plan, stages, plan.box), address(frame))
        plan_through_copies(plan, address(frame), overlapping, True)
    else:
        plan_stage(plan, stages, plan.box, True)


@cfunc
@nogil
def bind_call(plan: pointer[Plan], signature: pointer[Signature]) -> bint:
    """Check the call, and lay out the results that it lacks. On false, the call has the error."""
    plan.signature = signature
    if setjmp(plan.escape):
        return False
    bind_arrays(plan)
    return True


@cfunc
@nogil
def plan_call(plan: pointer[Plan], stages: pointer[Stage]) -> bint:
    """Follows `bind_call`. On false, the call has the error."""
    if setjmp(plan.escape):
        return False
    plan_work(plan, stages)
    return True


@cfunc
@nogil
def bind_axes(plan: pointer[Plan], signature: pointer[Signature]) -> bint:
    """The part of `bind_call` that needs no arrays."""
    plan.signature = signature
    if setjmp(plan.escape):
        return False
    start_box(plan, 0)
    return True
