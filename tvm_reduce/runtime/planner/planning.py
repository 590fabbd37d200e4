"""Turn one stage on one box into launches: by copying, cutting, merging and finishing."""

import cython
from cython import address, bint, cfunc, declare, nogil, pointer
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    DTYPES,
    MOST_ARRAYS,
    NO_DATA,
    OUTER_AXES,
    SWAPPED,
    Box,
    Cut,
    Frame,
    Link,
    Plan,
    Stage,
)

if not cython.compiled:
    from .boxes import (
        appended,
        copied,
        even_parts,
        extent,
        forwards,
        inner_axes_swapped,
        kept_axes,
        lay_dense,
        picked,
        reach,
        rest_part,
        restricted,
        simplified,
        size_of,
        slots_of,
        spliced,
        varying_axes,
        with_kept,
    )
    from .cuts import (
        bytes_of_states,
        choose_cut,
        clashing_arrays,
        cut_for_rider,
        cut_into_pieces,
        has_short_planes,
        is_better_as_rows,
        is_split_by_parameters,
        most_repeats,
        outermost,
    )
    from .frames import awkward_arrays, axes_of_copy, fit, threads_for
    from .memory import room, scratch_array
    from .numbers import bit, ceil_div, count_bits, first_bits, has, itemsize_of
    from .steps import close_loop, copy, launch_stage, open_loop


@cfunc
@nogil
def tidy(plan: pointer[Plan], stage: pointer[Stage], box: Box) -> Box:
    """In the order of memory, on as few axes as the arrays allow."""
    box = forwards(plan, box, stage.elements, stage.lead)
    # A full-size result sets the order if x is broadcast, which leaves it open.
    only_in_result = (
        varying_axes(box, stage.inputs) & ~varying_axes(box, stage.lead) if stage.maps else 0
    )
    return simplified(plan, box, stage.inputs if only_in_result else stage.lead, stage.indexed)


@cfunc
@nogil
def plan_stage(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, for_speed: bint
) -> cython.void:
    """The box has the stage's arrays, in order. Without `for_speed`, only needed cuts are made."""
    if stage.rider.distance:
        plan_with_rider(plan, stage, simplified(plan, box, stage.lead, False))
        return
    frame, mark = declare(Frame), plan.used
    fit(plan, stage, tidy(plan, stage, box), address(frame))
    for_speed = for_speed and not frame.is_tiny
    if for_speed and is_better_as_rows(plan, address(frame)):
        fit(plan, stage, inner_axes_swapped(plan, frame.box), address(frame))
    awkward = awkward_arrays(address(frame))
    if for_speed:
        awkward |= clashing_arrays(plan, address(frame))
    if awkward & stage.elements:
        plan_with_copies(plan, address(frame), awkward, for_speed)
    elif not (for_speed and plan_as_wider_columns(plan, address(frame))):
        cut = choose_cut(plan, address(frame), for_speed)
        if cut.lifted or cut.axis >= 0:
            plan_cut_within_room(plan, stage, frame.box, cut)
        elif awkward:
            plan_with_copies(plan, address(frame), awkward, False)
        elif count_bits(frame.outer) > OUTER_AXES:
            plan_in_loop(plan, stage, frame.box, outermost(frame.outer), True, False)
        else:
            launch_stage(plan, address(frame))
    plan.used = mark


@cfunc
@nogil
def linked(plan: pointer[Plan], stage: pointer[Stage], link: pointer[Link], box: Box) -> Box:
    return picked(plan, box, link.picks, stage[link.distance].arrays)


@cfunc
@nogil
def plan_linked(
    plan: pointer[Plan], stage: pointer[Stage], link: pointer[Link], box: Box
) -> cython.void:
    plan_stage(plan, stage + link.distance, linked(plan, stage, link, box), True)


@cfunc
@nogil
def cost_of(plan: pointer[Plan], stage: pointer[Stage], box: Box) -> cython.double:
    """Per element. One with gaps around it costs as much as the memory that it brings in."""
    fed = plan.classes.size * stage[stage.feeder.distance].cost if stage.feeder.distance else 0
    nearest: int64_t = 64
    for axis in box.axes[: box.rank]:
        if axis.size > 1:
            nearest = min(nearest, reach(axis, stage.lead))
    return stage.cost + fed + nearest


@cfunc
@nogil
def plan_in_loop(
    plan: pointer[Plan],
    stage: pointer[Stage],
    box: Box,
    at: cython.int,
    parallel: bint,
    for_speed: bint,
) -> cython.void:
    work = size_of(box) * cost_of(plan, stage, box)
    loop = open_loop(plan, box, at, threads_for(plan, work) if parallel else 1)
    plan_stage(plan, stage, spliced(plan, box, at, 0), for_speed)
    close_loop(plan, loop)


@cfunc
@nogil
def plan_parts(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, cut: Cut, states: uint32_t
) -> cython.void:
    """Run the stage on each part. Along the cut axis, `states` have an element per slot."""
    even, mark = even_parts(plan, box, cut, states), plan.used
    across = even.axes[cut.axis]
    if cut.fold > 1:
        even = repeated(plan, stage, even, stage.outputs, cut.axis + 2)
    if cut.looped:
        plan_in_loop(plan, stage, even, cut.axis, cut.parallel, True)
    else:
        plan_stage(plan, stage, even, False)
    plan.used = mark
    if box.axes[cut.axis].size % (cut.length * cut.fold):
        plan_stage(plan, stage, rest_part(plan, box, cut, states, across), cut.looped)


@cfunc
@nogil
def with_states(plan: pointer[Plan], stage: pointer[Stage], box: Box, axes: uint64_t) -> Box:
    """With a scratch array along `axes` for each field of the stage's state, after its own."""
    partial = stage + stage.partial.distance
    own = copied(plan, box, partial.results)
    for field in range(partial.results):
        array = scratch_array(plan, partial.dtypes[partial.inputs + field], extent(box, axes))
        lay_dense(own, box.count + field, array, axes)
    return own


@cfunc
@nogil
def plan_merge(plan: pointer[Plan], stage: pointer[Stage], box: Box, cut: Cut) -> cython.void:
    """Reduce each part to a state, then merge the states and finish them."""
    partial, axes = stage + stage.partial.distance, kept_axes(box) | cut.lifted
    slots = spliced(plan, box, 0, 1)
    if cut.axis >= 0:
        slots.axes[cut.axis].size = slots_of(box, cut)
        axes |= bit(cut.axis)
    slots = with_states(plan, stage, slots, axes)
    parts = with_kept(plan, linked(plan, stage, address(stage.partial), slots), cut.lifted)
    mark = plan.used
    if cut.axis >= 0:
        parts.axes[cut.axis].size = box.axes[cut.axis].size
        plan_parts(plan, partial, parts, cut, first_bits(partial.results) << partial.inputs)
    elif has(cut.lifted, box.rank - 1):
        plan_stage(
            plan, partial, repeated(plan, partial, parts, partial.outputs, box.rank - 1), True
        )
    else:
        plan_stage(plan, partial, parts, True)
    plan.used = mark
    plan_linked(plan, stage, address(stage.finish), restricted(plan, slots, axes))


@cfunc
@nogil
def plan_cut(plan: pointer[Plan], stage: pointer[Stage], box: Box, cut: Cut) -> cython.void:
    if not stage.sweeps or (cut.axis >= 0 and not box.axes[cut.axis].reduced):
        plan_parts(plan, stage, box, cut, 0)
    elif not stage.maps:
        plan_merge(plan, stage, box, cut)
    else:  # Reduce to one state per output, and apply that to the elements.
        merged = with_states(plan, stage, box, kept_axes(box))
        reducing, mark = linked(plan, stage, address(stage.partial), merged), plan.used
        plan_merge(plan, stage + stage.partial.distance, reducing, cut)
        plan.used = mark
        plan_linked(plan, stage, address(stage.apply), merged)
        if stage.results > stage[stage.apply.distance].results:
            plan_linked(
                plan, stage, address(stage.finish), restricted(plan, merged, kept_axes(box))
            )


@cfunc
@nogil
def plan_cut_within_room(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, cut: Cut
) -> cython.void:
    needed = bytes_of_states(stage, box, cut) if stage.sweeps else 0
    if needed > room(plan):
        pieces = ceil_div(needed, plan.limits.piece_bytes)
        cut = cut_into_pieces(plan, stage, box, first_bits(box.rank), pieces)
    plan_cut(plan, stage, box, cut)


@cfunc
@nogil
def repeated(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, arrays: uint32_t, along: cython.int
) -> Box:
    """With these inputs repeated along an axis in scratch space, so that the axis can merge."""
    for array in range(stage.inputs):
        if has(arrays, array):
            axes = varying_axes(box, array) | bit(along)
            box = with_copy(plan, stage, box, array, axes)
            copy(plan, box, stage.arrays, array, axes)
            box.count = stage.arrays
    return box


@cfunc
@nogil
def plan_as_wider_columns(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Merge the two inner axes, if only small inputs keep them apart. Returns whether it did."""
    stage, box, inner = frame.stage, frame.box, frame.box.rank - 1
    if stage.sweeps:
        if not is_split_by_parameters(plan, frame):
            return False
        box = repeated(plan, stage, box, stage.parameters, inner)
    else:
        if not (stage.outputs and has_short_planes(plan, frame)):
            return False
        if most_repeats(plan, frame) < frame.length.size:
            return False
        box = repeated(plan, stage, with_kept(plan, box, bit(inner)), stage.outputs, inner)
    plan_stage(plan, stage, box, True)
    return True


@cfunc
@nogil
def dtype_of_copy(stage: pointer[Stage], box: Box, array: cython.int) -> cython.int:
    """Swapping bytes and casting are two copies, as few kernels then serve all dtypes."""
    own = box.arrays[array].dtype
    return own % DTYPES if own & SWAPPED else stage.dtypes[array]


@cfunc
@nogil
def with_copy(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, array: cython.int, axes: uint64_t
) -> Box:
    """With scratch space along `axes` in an array's place. The array itself goes last."""
    own = copied(plan, box, 1)
    own.arrays[box.count] = box.arrays[array]
    for at in range(box.rank):
        own.axes[at].strides[box.count] = box.axes[at].strides[array]
    space = scratch_array(plan, dtype_of_copy(stage, box, array), extent(box, axes))
    lay_dense(own, array, space, axes)
    return own


@cfunc
@nogil
def feed(plan: pointer[Plan], stage: pointer[Stage], box: Box) -> cython.void:
    """Have the feeder compute the full-size arrays, by reducing the classes."""
    own = linked(plan, stage, address(stage.feeder), with_kept(plan, box, first_bits(box.rank)))
    plan_stage(plan, stage + stage.feeder.distance, appended(plan, own, plan.classes), True)


@cfunc
@nogil
def plan_through_copies(
    plan: pointer[Plan], frame: pointer[Frame], arrays: uint32_t, for_speed: bint
) -> cython.void:
    """Copy these inputs to scratch space, run the stage there, and copy these results back."""
    stage, box, pairs = frame.stage, frame.box, declare(Box[MOST_ARRAYS])
    for array in range(stage.inputs + stage.results):
        if has(arrays, array):
            box = pairs[array] = with_copy(plan, stage, box, array, axes_of_copy(frame, array))
            box.count = stage.arrays
    for array in range(stage.inputs):
        if has(arrays, array) and frame.box.arrays[array].dtype & NO_DATA:
            if array == stage.lead:
                feed(plan, stage, box)
        elif has(arrays, array):
            copy(plan, pairs[array], box.count, array, axes_of_copy(frame, array))
    plan_stage(plan, stage, box, for_speed)
    for array in range(stage.inputs, stage.inputs + stage.results):
        if has(arrays, array) and not frame.box.arrays[array].dtype & NO_DATA:
            copy(plan, pairs[array], array, box.count, axes_of_copy(frame, array))


@cfunc
@nogil
def plan_with_copies(
    plan: pointer[Plan], frame: pointer[Frame], arrays: uint32_t, for_speed: bint
) -> cython.void:
    """In pieces, if the copies of these arrays would not stay in cache."""
    stage, box, piece_bytes = frame.stage, frame.box, plan.limits.piece_bytes
    needed: int64_t = 0
    axes: uint64_t = 0
    for array in range(stage.inputs + stage.results):
        if has(arrays, array):
            own = axes_of_copy(frame, array)
            needed += extent(box, own) * itemsize_of(dtype_of_copy(stage, box, array))
            axes |= own
    if axes and needed > (piece_bytes if arrays & stage.elements else room(plan)):
        cut = cut_into_pieces(plan, stage, box, axes, ceil_div(needed, piece_bytes))
        plan_cut(plan, stage, box, cut)
    else:
        plan_through_copies(plan, frame, arrays, for_speed)


@cfunc
@nogil
def rider_box(plan: pointer[Plan], stage: pointer[Stage], box: Box) -> Box:
    """The rider reduces the axes that its results do not have."""
    own = linked(plan, stage, address(stage.rider), box)
    for at in range(own.rank):
        own.axes[at].reduced = not own.axes[at].strides[own.count - 1]
    return own


@cfunc
@nogil
def plan_with_rider(plan: pointer[Plan], stage: pointer[Stage], box: Box) -> cython.void:
    """Both stages on one piece after another, so that the second finds its data in cache."""
    rider, across, mark = stage + stage.rider.distance, rider_box(plan, stage, box), plan.used
    cut = cut_for_rider(plan, stage, box, across)
    if cut.axis < 0:
        plan_linked(plan, stage, address(stage.alone), box)
        plan_stage(plan, rider, across, True)
    elif not across.axes[cut.axis].reduced:
        plan_parts(plan, stage, box, cut, 0)
    else:
        axes, slots = kept_axes(across) | bit(cut.axis), spliced(plan, across, 0, 1)
        slots.axes[cut.axis].size = slots_of(box, cut)
        slots, parts = with_states(plan, rider, slots, axes), copied(plan, box, 0)
        first = box.count - rider.results
        for field in range(rider.results):
            parts.arrays[first + field] = slots.arrays[across.count + field]
            for at in range(box.rank):
                parts.axes[at].strides[first + field] = slots.axes[at].strides[across.count + field]
        plan_parts(plan, stage, parts, cut, first_bits(rider.results) << first)
        plan_linked(plan, rider, address(rider.finish), restricted(plan, slots, axes))
    plan.used = mark
