"""Fit a box to the axes that a kernel has, and so choose its access pattern."""

import cython
from cython import bint, cast, cfunc, nogil, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    CHAIN,
    COLUMNS,
    FEWEST_REUSED_BYTES,
    LONG_ROWS,
    MEDIUM_ROWS,
    NARROW_COLUMNS,
    ROWS,
    SHORT_ROWS,
    Axis,
    Box,
    Frame,
    Limits,
    Plan,
    Stage,
)

if not cython.compiled:
    from .boxes import continues, unit_axis, varying_axes
    from .numbers import bit, first_bits, has, itemsize_of, round_up


@cfunc
@nogil
def is_columns(frame: pointer[Frame]) -> bint:
    return frame.pattern >= COLUMNS


@cfunc
@nogil
def per_output(frame: pointer[Frame]) -> int64_t:
    return frame.planes.size * frame.length.size


@cfunc
@nogil
def rereads(stage: pointer[Stage]) -> bint:
    return stage.sweeps + stage.maps > 1


@cfunc
@nogil
def threads_for(plan: pointer[Plan], work: cython.double) -> int64_t:
    """The most threads that pay for this much work."""
    if plan.shared or work < plan.limits.thread_work:
        return 1
    return cast(int64_t, min(2 * work / plan.limits.thread_work, 1e9))


@cfunc
@nogil
def any_steps(axis: Axis, arrays: uint32_t) -> bint:
    """Whether any of these arrays varies along `axis`."""
    return not continues(axis, unit_axis(), arrays)


@cfunc
@nogil
def place_axes(frame: pointer[Frame]) -> cython.void:
    """The innermost axes of each kind get the kernel's places. A map reduces nothing."""
    frame.kept = frame.planes = frame.length = unit_axis()
    frame.kept_at = frame.planes_at = frame.length_at = -1
    frame.outer = frame.surplus = 0
    frame.repeats = frame.size = 1
    for at in range(frame.box.rank - 1, -1, -1):
        axis = frame.box.axes[at]
        frame.size *= axis.size
        if axis.reduced and frame.length_at < 0:
            frame.length, frame.length_at = axis, at
        elif axis.reduced and frame.stage.sweeps and frame.planes_at < 0:
            frame.planes, frame.planes_at = axis, at
        elif axis.reduced and frame.stage.sweeps:
            frame.surplus |= bit(at)
        elif frame.kept_at < 0:
            frame.kept, frame.kept_at = axis, at
        else:
            frame.outer |= bit(at)
            frame.repeats *= axis.size


@cfunc
@nogil
def suits_short_rows(limits: pointer[Limits], frame: pointer[Frame], along_rows: bint) -> bint:
    stage, length = frame.stage, frame.length.size
    if length > limits.short_row or frame.kept.size < 2 * stage.lanes or frame.planes_at >= 0:
        return False
    is_dense: bint = any_steps(frame.kept, stage.parameters)
    if not has(stage.short_lengths, length) or (is_dense and stage.parameters != stage.broadcasts):
        return False
    if frame.length_at < 0:  # Rows of one element.
        return True
    transposed = stage.elements | (stage.parameters if is_dense else 0)
    return along_rows and continues(frame.kept, frame.length, transposed)


@cfunc
@nogil
def pattern_for(plan: pointer[Plan], frame: pointer[Frame]) -> cython.int:
    limits, stage, outputs, length = plan.limits, frame.stage, frame.kept.size, frame.length.size
    along_rows: bint = frame.length_at == frame.box.rank - 1
    if suits_short_rows(limits, frame, along_rows):
        return SHORT_ROWS
    if not along_rows:
        vectors = limits.wide_vectors
        fills_steps: bint = 4 * outputs >= 3 * round_up(outputs, 4 * stage.lanes)
        wide: bint = outputs >= vectors * stage.lanes or (fills_steps and vectors <= 8)
        suited = COLUMNS if wide else NARROW_COLUMNS
        return suited if has(stage.patterns, suited) else COLUMNS + NARROW_COLUMNS - suited
    in_flight = stage.decisions[2 * MEDIUM_ROWS].rows
    longest = min(limits.medium_vectors, CHAIN // 2 if plan.out_of_cache else stage.medium_vectors)
    is_medium: bint = frame.planes_at < 0 and length <= longest * stage.lanes
    is_medium = is_medium and 2 * outputs > in_flight
    if is_medium and has(stage.patterns, MEDIUM_ROWS):
        return MEDIUM_ROWS
    # Fewer outputs would not fill the most rows that can be in flight.
    are_many: bint = outputs >= 8 and has(stage.patterns, ROWS)
    return ROWS if are_many and length < limits.long_row else LONG_ROWS


@cfunc
@nogil
def fit(plan: pointer[Plan], stage: pointer[Stage], box: Box, frame: pointer[Frame]) -> cython.void:
    """`box` must be simplified."""
    frame.stage, frame.box, frame.itemsize = stage, box, itemsize_of(stage.dtypes[stage.lead])
    place_axes(frame)
    frame.pattern = pattern_for(plan, frame)
    lanes = frame.kept if frame.pattern == SHORT_ROWS or not box.rank else box.axes[box.rank - 1]
    frame.spread = stage.parameters and not any_steps(lanes, stage.parameters)
    frame.out_of_cache = plan.out_of_cache and has(stage.sized_patterns, frame.pattern)
    frame.decisions = stage.decisions + 2 * frame.pattern + frame.out_of_cache
    frame.streams = frame.decisions.stream and may_stream(plan, frame)
    frame.threads = threads_for(plan, frame.size * stage.cost)
    frame.is_tiny = (
        frame.threads == 1 and frame.size * frame.itemsize < plan.limits.smallest_part_bytes
    )


@cfunc
@nogil
def may_stream(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Only into `out` or reused pages: fresh ones and scratch space are in cache anyway."""
    stage, run = frame.stage, frame.kept.size if is_columns(frame) else frame.length.size
    if not stage.maps or run < 4 * stage.lanes:
        return False
    result = frame.box.arrays[stage.inputs]
    if result.slot >= plan.box.count:
        return False
    if not has(plan.call.given, result.slot):
        size = plan.elements * itemsize_of(result.dtype)
        return plan.reuses_pages and size >= FEWEST_REUSED_BYTES
    return cast(cython.size_t, plan.call.views[result.slot].data) % itemsize_of(result.dtype) == 0


@cfunc
@nogil
def is_foreign(stage: pointer[Stage], box: Box, array: cython.int) -> bint:
    """Whether its bytes are not whole elements of the type that the kernel reads."""
    strides: int64_t = 0
    for at in range(box.rank):
        strides |= box.axes[at].strides[array]
    dtype = stage.dtypes[array]
    return box.arrays[array].dtype != dtype or strides & (itemsize_of(dtype) - 1) != 0


@cfunc
@nogil
def vector_axis(frame: pointer[Frame], array: cython.int) -> cython.int:
    """The axis along which the kernel needs this array to be dense, or -1."""
    if has(frame.stage.outputs, array):
        return frame.kept_at
    return -1 if frame.spread and has(frame.stage.parameters, array) else frame.box.rank - 1


@cfunc
@nogil
def awkward_arrays(frame: pointer[Frame]) -> uint32_t:
    """Those that the kernel cannot use where they lie."""
    stage, box, awkward = frame.stage, frame.box, cast(uint32_t, 0)
    for array in range(stage.inputs + stage.results):
        at = vector_axis(frame, array)
        gapped: bint = at >= 0 and box.axes[at].strides[array] != itemsize_of(stage.dtypes[array])
        if gapped or is_foreign(stage, box, array):
            awkward |= bit(array)
    return awkward


@cfunc
@nogil
def axes_of_copy(frame: pointer[Frame], array: cython.int) -> uint64_t:
    """The axes that a copy of this array must have for the kernel."""
    if has(frame.stage.elements, array):
        return first_bits(frame.box.rank)
    at = vector_axis(frame, array)
    return varying_axes(frame.box, array) | (bit(at) if at >= 0 else 0)
