"""A box is a set of arrays seen through common axes. Planning reorders, merges and cuts them.

No function changes a box that it is given.
"""

import cython
from cython import address, bint, cast, cfunc, declare, nogil, pointer, sizeof
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import llabs
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    MOST_ARRAYS,
    Array,
    Axis,
    Box,
    Cut,
    Plan,
)

if not cython.compiled:
    from .memory import take, take_numbers
    from .numbers import bit, has, itemsize_of

NO_STRIDES = declare(int64_t[MOST_ARRAYS])


@cfunc
@nogil
def unit_axis() -> Axis:
    return Axis(1, False, 0, address(NO_STRIDES[0]))


@cfunc
@nogil
def new_axes(plan: pointer[Plan], rank: cython.int) -> pointer[Axis]:
    return cast(pointer[Axis], take(plan, rank * sizeof(Axis)))


@cfunc
@nogil
def new_arrays(plan: pointer[Plan], count: cython.int) -> pointer[Array]:
    return cast(pointer[Array], take(plan, count * sizeof(Array)))


@cfunc
@nogil
def extent(box: Box, axes: uint64_t) -> int64_t:
    """The product of these axes' sizes."""
    product: int64_t = 1
    for at in range(box.rank):
        if has(axes, at):
            product *= box.axes[at].size
    return product


@cfunc
@nogil
def size_of(box: Box) -> int64_t:
    return extent(box, ~cast(uint64_t, 0))


@cfunc
@nogil
def kept_axes(box: Box) -> uint64_t:
    axes: uint64_t = 0
    for at in range(box.rank):
        if not box.axes[at].reduced:
            axes |= bit(at)
    return axes


@cfunc
@nogil
def varying_axes(box: Box, array: cython.int) -> uint64_t:
    axes: uint64_t = 0
    for at in range(box.rank):
        if box.axes[at].strides[array]:
            axes |= bit(at)
    return axes


@cfunc
@nogil
def continues(outer: Axis, inner: Axis, arrays: uint32_t) -> bint:
    """Whether, in these arrays, one step of `outer` goes just past the end of `inner`."""
    array = 0
    while arrays >> array:
        if has(arrays, array) and outer.strides[array] != inner.strides[array] * inner.size:
            return False
        array += 1
    return True


@cfunc
@nogil
def picked(plan: pointer[Plan], box: Box, picks: pointer[uint8_t], count: cython.int) -> Box:
    """Only these arrays, in this order. A pick past the last gives a place for a new array."""
    own = Box(box.rank, count, new_axes(plan, box.rank), new_arrays(plan, count), box.origin)
    for at in range(box.rank):
        own.axes[at] = box.axes[at]
        own.axes[at].strides = take_numbers(plan, count)
    for array in range(count):
        pick = picks[array] if picks else array
        own.arrays[array] = box.arrays[pick] if pick < box.count else Array(0, 0, 0)
        for at in range(box.rank):
            own.axes[at].strides[array] = box.axes[at].strides[pick] if pick < box.count else 0
    return own


@cfunc
@nogil
def copied(plan: pointer[Plan], box: Box, more: cython.int) -> Box:
    """A box that may be changed, with places for `more` arrays."""
    return picked(plan, box, cython.NULL, box.count + more)


@cfunc
@nogil
def lay_dense(box: Box, index: cython.int, array: Array, axes: uint64_t) -> cython.void:
    """Put `array` into a box that may be changed: dense along `axes`, and broadcast elsewhere."""
    box.arrays[index] = array
    stride = itemsize_of(array.dtype)
    for at in range(box.rank - 1, -1, -1):
        box.axes[at].strides[index] = stride if has(axes, at) else 0
        if has(axes, at):
            stride *= box.axes[at].size


@cfunc
@nogil
def move(box: Box, axis: Axis, steps: int64_t) -> Box:
    """Start a box that may be changed further along `axis`."""
    for array in range(box.count):
        box.arrays[array].offset += steps * axis.strides[array]
    box.origin += steps * axis.position
    return box


@cfunc
@nogil
def runs_backwards(axis: Axis, arrays: uint32_t) -> bint:
    for array in range(MOST_ARRAYS):  # noqa: SIM110  (a generator needs Python)
        if has(arrays, array) and axis.strides[array] > 0:
            return False
    return True


@cfunc
@nogil
def forwards(plan: pointer[Plan], box: Box, arrays: uint32_t, lead: cython.int) -> Box:
    """Turn round each axis along which all these arrays run backwards."""
    for at in range(box.rank):
        if box.axes[at].strides[lead] < 0 and runs_backwards(box.axes[at], arrays):
            box = copied(plan, box, 0)
            box = move(box, box.axes[at], box.axes[at].size - 1)
            box.axes[at].position *= -1
            for array in range(box.count):
                box.axes[at].strides[array] *= -1
    return box


@cfunc
@nogil
def reach(axis: Axis, lead: cython.int) -> int64_t:
    """How far one step goes. Broadcast axes count as the outermost."""
    return llabs(axis.strides[lead]) if axis.strides[lead] else INT64_MAX


@cfunc
@nogil
def simplified(plan: pointer[Plan], box: Box, lead: cython.int, indexed: bint) -> Box:
    """Drop axes of size 1, sort by `lead`'s strides and merge neighbours."""
    axes, rank = new_axes(plan, box.rank), 0
    for axis in box.axes[: box.rank]:
        if axis.size > 1:
            at = rank
            while at and reach(axes[at - 1], lead) < reach(axis, lead):
                axes[at] = axes[at - 1]
                at -= 1
            axes[at] = axis
            axes[at].position *= indexed
            rank += 1
    last = 0
    for at in range(1, rank):
        outer, inner = axes[last], axes[at]
        alike: bint = (
            outer.reduced == inner.reduced and outer.position == inner.position * inner.size
        )
        if alike and continues(outer, inner, bit(box.count) - 1):
            inner.size *= outer.size
        else:
            last += 1
        axes[last] = inner
    return Box(min(rank, last + 1), box.count, axes, box.arrays, box.origin * indexed)


@cfunc
@nogil
def spliced(plan: pointer[Plan], box: Box, at: cython.int, count: cython.int) -> Box:
    """With `count` copies of the axis `at` in its place."""
    axes = new_axes(plan, box.rank + count - 1)
    for own in range(box.rank + count - 1):
        axes[own] = box.axes[own if own < at else at if own < at + count else own - count + 1]
    return Box(box.rank + count - 1, box.count, axes, box.arrays, box.origin)


@cfunc
@nogil
def inner_axes_swapped(plan: pointer[Plan], box: Box) -> Box:
    own = spliced(plan, box, 0, 1)
    own.axes[box.rank - 1], own.axes[box.rank - 2] = box.axes[box.rank - 2], box.axes[box.rank - 1]
    return own


@cfunc
@nogil
def appended(plan: pointer[Plan], box: Box, axis: Axis) -> Box:
    axes = new_axes(plan, box.rank + 1)
    for at in range(box.rank):
        axes[at] = box.axes[at]
    axes[box.rank] = axis
    return Box(box.rank + 1, box.count, axes, box.arrays, box.origin)


@cfunc
@nogil
def with_kept(plan: pointer[Plan], box: Box, axes: uint64_t) -> Box:
    """With these axes no longer reduced."""
    own = spliced(plan, box, 0, 1)
    for at in range(box.rank):
        own.axes[at].reduced &= not has(axes, at)
    return own


@cfunc
@nogil
def restricted(plan: pointer[Plan], box: Box, axes: uint64_t) -> Box:
    """With only the first element along all other axes."""
    own = spliced(plan, box, 0, 1)
    for at in range(box.rank):
        if not has(axes, at):
            own.axes[at].size = 1
    return own


@cfunc
@nogil
def stepping(
    plan: pointer[Plan], box: Box, axis: Axis, elements: int64_t, states: uint32_t, slots: int64_t
) -> Axis:
    """`axis`, where one step passes that many elements, and in `states` that many slots."""
    strides = take_numbers(plan, box.count)
    for array in range(box.count):
        strides[array] = axis.strides[array] * (slots if has(states, array) else elements)
    return Axis(axis.size, axis.reduced, axis.position * elements, strides)


@cfunc
@nogil
def even_parts(plan: pointer[Plan], box: Box, cut: Cut, states: uint32_t) -> Box:
    """The cut axis as three: across the parts, along one, and across what a step takes."""
    axis, own = box.axes[cut.axis], spliced(plan, box, cut.axis, 3)
    across, along, side_by_side = (
        own.axes + cut.axis,
        own.axes + cut.axis + 1,
        own.axes + cut.axis + 2,
    )
    across[0] = stepping(plan, box, axis, cut.length * cut.fold, states, cut.fold)
    along[0] = stepping(plan, box, axis, cut.fold, states, 0)
    across.size, along.size = axis.size // (cut.length * cut.fold), cut.length
    side_by_side.size = cut.fold
    across.reduced = side_by_side.reduced = False
    return own


@cfunc
@nogil
def rest_part(plan: pointer[Plan], box: Box, cut: Cut, states: uint32_t, across: Axis) -> Box:
    """What the even parts leave over."""
    own = move(copied(plan, box, 0), across, across.size)
    own.axes[cut.axis] = stepping(plan, box, box.axes[cut.axis], 1, states, 0)
    own.axes[cut.axis].size %= cut.length * cut.fold
    return own


@cfunc
@nogil
def slots_of(box: Box, cut: Cut) -> int64_t:
    """How many partial states the cut axis gives each output."""
    size, part = box.axes[cut.axis].size, cut.length * cut.fold
    return size // part * cut.fold + (size % part > 0)
