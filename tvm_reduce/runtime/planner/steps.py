"""Add launches and loops to a plan."""

import cython
from cython import NULL, address, bint, cast, cfunc, declare, nogil, pointer, sizeof
from cython.cimports.libc.stdint import int64_t, uint8_t, uint64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    DTYPES,
    GEOMETRY_FIELDS,
    LAUNCH,
    LONGEST_SHORT_ROW,
    LOOP,
    ORIGIN_FIELD,
    OUTER_AXES,
    RANK,
    SHORT_ROWS,
    SHORT_VARIANTS,
    SWAPPED,
    UINT8,
    UNAVAILABLE,
    Array,
    Axis,
    Box,
    Frame,
    Plan,
    Step,
)

if not cython.compiled:
    from .boxes import new_arrays, picked, restricted, simplified, size_of, spliced, unit_axis
    from .frames import threads_for
    from .memory import take, take_numbers
    from .numbers import ceil_div, has, itemsize_of, log_itemsize
    from .tiles import ahead_of, threads_of, tile_of


@cfunc
@nogil
def add_step(plan: pointer[Plan], kind: cython.int, box: Box) -> pointer[Step]:
    step = cast(pointer[Step], take(plan, sizeof(Step)))
    step.kind, step.next, step.count, step.arrays = kind, NULL, box.count, box.arrays
    plan.end[0], plan.end = step, address(step.next)
    return step


@cfunc
@nogil
def add_launch(
    plan: pointer[Plan], box: Box, axes: pointer[Axis], kernel: cython.size_t, in_bytes: bint
) -> pointer[Step]:
    """With the geometry of `box` on a kernel's RANK `axes`."""
    step = add_step(plan, LAUNCH, box)
    step.kernel, step.stage, step.fixed, step.next_launch = kernel, NULL, False, NULL
    plan.end_of_launches[0], plan.end_of_launches = step, address(step.next_launch)
    plan.lacks_kernels |= kernel <= UNAVAILABLE
    step.geometry = geometry = take_numbers(plan, GEOMETRY_FIELDS + RANK * (box.count + 1))
    geometry[RANK + 1], geometry[RANK + 2], geometry[ORIGIN_FIELD] = plan.size, 0, box.origin
    for array in range(box.count):
        shift = 0 if in_bytes else log_itemsize(box.arrays[array].dtype)
        for at in range(RANK):
            geometry[GEOMETRY_FIELDS + RANK * array + at] = axes[at].strides[array] >> shift
    for at in range(RANK):
        geometry[at] = axes[at].size
        geometry[GEOMETRY_FIELDS + RANK * box.count + at] = axes[at].position
    return step


@cfunc
@nogil
def variant_of(frame: pointer[Frame]) -> cython.int:
    if frame.pattern == SHORT_ROWS:
        return frame.length.size - 1 + LONGEST_SHORT_ROW * frame.spread
    choices = 4 * frame.out_of_cache + 2 * frame.spread + frame.streams
    return SHORT_VARIANTS + 8 * (frame.pattern - 1) + choices


@cfunc
@nogil
def launch_stage(plan: pointer[Plan], frame: pointer[Frame]) -> cython.void:
    """The frame must fit the kernel as it is."""
    stage, box, variant = frame.stage, frame.box, variant_of(frame)
    axes, free = declare(Axis[RANK]), OUTER_AXES
    axes[0] = axes[1] = axes[2] = unit_axis()
    axes[3], axes[4], axes[5] = frame.kept, frame.planes, frame.length
    for at in range(box.rank - 1, -1, -1):
        if has(frame.outer, at):
            free -= 1
            axes[free] = box.axes[at]
    box.count = stage.inputs + stage.results
    fixed: bint = frame.decisions.fixed and (not plan.loops)
    step = add_launch(plan, box, axes, 0 if fixed else stage.kernels[variant], False)
    step.stage, step.variant, step.fixed, step.threads = stage, variant, fixed, threads_of(frame)
    step.geometry[RANK] = tile_of(plan, frame)
    step.geometry[RANK + 2] = ahead_of(frame, step.geometry[RANK])


@cfunc
@nogil
def open_loop(plan: pointer[Plan], box: Box, at: cython.int, threads: int64_t) -> pointer[Step]:
    """The steps that follow run once for each element of the axis, up to `close_loop`."""
    axis, loop = box.axes[at], add_step(plan, LOOP, box)
    loop.turns, loop.position, loop.threads = axis.size, axis.position, min(threads, axis.size)
    loop.arrays = new_arrays(plan, box.count)
    for array in range(box.count):
        loop.arrays[array] = Array(box.arrays[array].slot, 0, axis.strides[array])
    loop.body, plan.end = NULL, address(loop.body)
    plan.loops += 1
    if loop.threads > 1:
        # Until the loop is closed, it keeps the peak so far, and the plan counts one thread's.
        loop.first_own_slot, loop.own_bytes = plan.used.slots, plan.scratch_bytes
        plan.scratch_bytes, plan.shared = plan.used.scratch, True
    return loop


@cfunc
@nogil
def close_loop(plan: pointer[Plan], loop: pointer[Step]) -> cython.void:
    plan.end = address(loop.next)
    plan.loops -= 1
    if loop.threads > 1:
        peak_before, loop.own_bytes = loop.own_bytes, plan.scratch_bytes - plan.used.scratch
        affordable = (plan.budget - plan.used.scratch) // max(1, loop.own_bytes)
        loop.threads = max(1, min(loop.threads, affordable))
        plan.scratch_bytes = max(peak_before, plan.used.scratch + loop.threads * loop.own_bytes)
        plan.shared = False


@cfunc
@nogil
def copy_variant(source: cython.int, target: cython.int) -> cython.int:
    """Where the type stays the same, only its size matters."""
    if source % DTYPES == target % DTYPES:
        source, target = (source ^ target) & SWAPPED, UINT8 + log_itemsize(target)
        source += target
    return source * DTYPES + target


@cfunc
@nogil
def launch_copy(plan: pointer[Plan], box: Box) -> cython.void:
    """From the first array of a simplified box to the second."""
    if box.rank > RANK - 1:
        loop = open_loop(plan, box, 0, 1)
        launch_copy(plan, spliced(plan, box, 0, 0))
        close_loop(plan, loop)
        return
    axes = declare(Axis[RANK])
    for at in range(RANK):
        inward = box.rank - (RANK - at if at == RANK - 1 else RANK - 1 - at)
        axes[at] = box.axes[inward] if inward >= 0 and at != RANK - 2 else unit_axis()
    variant = copy_variant(box.arrays[0].dtype, box.arrays[1].dtype)
    step = add_launch(
        plan, box, axes, plan.machine.copies[variant // DTYPES][variant % DTYPES], True
    )
    step.variant = variant
    step.threads = threads_for(plan, 2 * size_of(box) * itemsize_of(box.arrays[1].dtype))
    step.geometry[RANK] = ceil_div(axes[OUTER_AXES].size, step.threads)


@cfunc
@nogil
def copy(
    plan: pointer[Plan], box: Box, source: cython.int, target: cython.int, axes: uint64_t
) -> cython.void:
    """Copy one of the box's arrays to another, along `axes`. Not both may be swapped and cast."""
    picks = declare(uint8_t[2])
    picks[0], picks[1] = source, target
    pair = picked(plan, restricted(plan, box, axes), picks, 2)
    for at in range(pair.rank):
        pair.axes[at].reduced = False
    launch_copy(plan, simplified(plan, pair, 1, False))
