"""When to cut an axis into parts.

Cuts depend on shapes and on the machine, never on the thread count, so neither do results.
"""

import cython
from cython import bint, cast, cfunc, nogil, pointer
from cython.cimports.libc.stdint import INT64_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import llabs
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    CACHE_WAY_BYTES,
    CACHE_WAYS,
    CHAIN,
    TILE_CAPACITY,
    Axis,
    Box,
    Cut,
    Frame,
    Plan,
    Stage,
)

if not cython.compiled:
    from .boxes import continues, extent, kept_axes, size_of, slots_of, varying_axes
    from .frames import is_columns, per_output, rereads, threads_for
    from .memory import room
    from .numbers import bit, ceil_div, count_bits, first_bits, gcd, has, itemsize_of, round_up
    from .tiles import group_of, strips_of


@cfunc
@nogil
def lifting(axes: uint64_t) -> Cut:
    """Cuts no axis."""
    return Cut(axes, -1, 1, 1, False, False)


@cfunc
@nogil
def ends_in_one_run(frame: pointer[Frame]) -> bint:
    """Whether a kept axis goes straight on from the innermost one, below a third."""
    if frame.box.rank < 3:
        return False
    middle, inner = frame.box.axes[frame.box.rank - 2], frame.box.axes[frame.box.rank - 1]
    return not middle.reduced and continues(middle, inner, frame.stage.elements)


@cfunc
@nogil
def has_short_planes(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Whether a short inner reduced axis is better treated as more columns."""
    if is_columns(frame) or frame.stage.indexed or not ends_in_one_run(frame):
        return False
    above, inner, lanes = frame.box.axes[frame.box.rank - 3], frame.length.size, frame.stage.lanes
    vectors = plan.limits.plane_vectors
    is_short: bint = 8 * inner < vectors * lanes or inner < min(vectors * lanes, above.size // 4)
    return above.reduced and above.size >= 32 and is_short


@cfunc
@nogil
def is_split_by_parameters(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Whether columns come in groups only for their parameters, which are cheap to repeat."""
    if not (is_columns(frame) and frame.spread and ends_in_one_run(frame)):
        return False
    copies: int64_t = 0
    for array in range(frame.stage.inputs):
        if has(frame.stage.parameters, array):
            copies += extent(frame.box, varying_axes(frame.box, array) | bit(frame.kept_at))
    return 8 * copies < min(room(plan), frame.size)


@cfunc
@nogil
def most_repeats(plan: pointer[Plan], frame: pointer[Frame]) -> int64_t:
    """How many copies of the per-output inputs there is room for."""
    stage, size = frame.stage, cast(int64_t, 0)
    for array in range(stage.inputs):
        if has(stage.outputs, array):
            size += extent(frame.box, kept_axes(frame.box)) * itemsize_of(stage.dtypes[array])
    return room(plan) // size if size else INT64_MAX


@cfunc
@nogil
def fold_of(plan: pointer[Plan], frame: pointer[Frame]) -> int64_t:
    """How many narrow rows to take as one."""
    stage, columns, lanes = frame.stage, frame.kept.size, frame.stage.lanes
    if not is_columns(frame) or stage.indexed or stage.parameters != stage.broadcasts:
        return 1
    folded = plan.limits.folded_columns
    if not folded or frame.length.size * columns < plan.limits.smallest_part_bytes:
        return 1
    wasteful: bint = 5 * columns < 4 * round_up(columns, lanes)
    if not stage.sweeps:
        wasteful = wasteful or columns < (512 if frame.streams else 16 * lanes)
    if not wasteful or not continues(frame.length, frame.kept, stage.elements | stage.broadcasts):
        return 1
    fold = lanes // gcd(lanes, columns)
    while fold * columns <= (folded if stage.sweeps else 4 * folded):
        fold *= 2
    fold = max(1, min(fold, TILE_CAPACITY // columns, most_repeats(plan, frame)))
    return fold if frame.length.size >= 8 * fold else 1


@cfunc
@nogil
def is_better_as_rows(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Whether a few short columns leave more lanes idle than it costs to gather them into rows."""
    stage, columns = frame.stage, frame.kept.size
    if not (is_columns(frame) and stage.sweeps and frame.length_at == frame.box.rank - 2):
        return False
    if columns > plan.limits.short_row or frame.length.size <= stage.lanes or frame.repeats == 1:
        return False
    if fold_of(plan, frame) > 1:
        return False
    copying = frame.itemsize * count_bits(stage.elements) * (3 if columns <= 4 else 6)
    return stage.cost * (min(stage.lanes, 8) - columns) > copying * columns


@cfunc
@nogil
def clashing_arrays(plan: pointer[Plan], frame: pointer[Frame]) -> uint32_t:
    """Those whose short columns would push themselves out of the cache between two passes.

    Rows that lie a large power of two apart, as the classes of an image do, share a few cache sets.
    """
    stage, rows, arrays = frame.stage, frame.length.size, cast(uint32_t, 0)
    if not (is_columns(frame) and rereads(stage) and frame.planes_at < 0):
        return 0
    if rows * plan.limits.shortest_run * frame.itemsize > 2 * plan.limits.piece_bytes:
        return 0
    for array in range(stage.inputs + stage.writes_twice):
        stride = llabs(frame.length.strides[array])
        per_set = rows * gcd(stride, CACHE_WAY_BYTES) // CACHE_WAY_BYTES
        if stride and per_set > CACHE_WAYS and has(stage.elements, array):
            arrays |= bit(array)
    return arrays


@cfunc
@nogil
def longest_exact(plan: pointer[Plan], frame: pointer[Frame]) -> int64_t:
    """The most elements per output that one kernel can add up within the error bound."""
    if not frame.stage.adds_float64:
        return INT64_MAX // 2
    if is_columns(frame):
        return plan.limits.float64_blocks * min(frame.length.size, frame.decisions.block)
    return plan.limits.float64_blocks * min(frame.length.size, frame.stage.lanes) * CHAIN // 2


@cfunc
@nogil
def wants_whole_rows(plan: pointer[Plan], frame: pointer[Frame]) -> bint:
    """Strips of columns need no merge, but are slow if narrow or far from the cache."""
    if per_output(frame) < (512 if frame.stage.maps else 256):
        return False
    touched = frame.size * frame.itemsize * count_bits(frame.stage.elements)
    return strips_of(frame) < plan.machine.cores or touched > plan.limits.most_striped_bytes


@cfunc
@nogil
def parts_for_speed(plan: pointer[Plan], frame: pointer[Frame], anyway: bint) -> int64_t:
    """Enough to give each core work, and to keep what is read twice in cache."""
    limits, stage = plan.limits, frame.stage
    parallel: bint = frame.threads > 1
    together = group_of(frame)
    if is_columns(frame) and wants_whole_rows(plan, frame):
        together = TILE_CAPACITY
    strip = 256  # The columns that are read twice together.
    width = min(frame.kept.size, min(together, strip) if rereads(stage) else together)
    unit_bytes = per_output(frame) * width * frame.itemsize
    overflows: bint = rereads(stage) and unit_bytes > limits.second_pass_bytes * (
        2 - is_columns(frame)
    )
    if not (parallel or overflows or anyway):
        return 1
    units = frame.repeats * ceil_div(frame.kept.size, together)
    starved: bint = units < 4 * plan.machine.cores and units % plan.machine.cores != 0
    if not (overflows or anyway or starved or (is_columns(frame) and not stage.sweeps)):
        return 1
    parts = ceil_div(
        unit_bytes, limits.second_pass_bytes // 4 if stage.sweeps > 1 else limits.part_bytes
    )
    if parallel:
        parts = round_up(max(parts, ceil_div(2 * plan.machine.cores, units)), plan.machine.cores)
    return min(parts, unit_bytes // limits.smallest_part_bytes)


@cfunc
@nogil
def even_length(size: int64_t, parts: int64_t, multiple: int64_t) -> int64_t:
    """Two elements at least where there is a choice, so that a merge has fewer than its parts."""
    length = max(size // parts, 2 if size > 3 else 1)
    return length - length % multiple if parts > 1 and length > multiple else length


@cfunc
@nogil
def cut_into(frame: pointer[Frame], parts: int64_t, fold: int64_t) -> Cut:
    cut = lifting(frame.surplus)
    if fold == 1 and parts < frame.planes.size:
        cut.axis, cut.length = frame.planes_at, even_length(frame.planes.size, parts, 1)
        return cut
    if frame.planes_at >= 0:
        cut.lifted |= bit(frame.planes_at)
    multiple = 1 if is_columns(frame) else frame.stage.lanes
    cut.length = even_length(
        frame.length.size // fold, ceil_div(parts, frame.planes.size), multiple
    )
    cut.axis, cut.fold = frame.length_at, fold
    return cut


@cfunc
@nogil
def span_of(axis: Axis) -> int64_t:
    return (axis.size - 1) * llabs(axis.position)


@cfunc
@nogil
def cut_for_span(plan: pointer[Plan], frame: pointer[Frame]) -> Cut:
    cut = lifting(frame.surplus)
    if span_of(frame.planes) + span_of(frame.length) >= plan.limits.longest_span:
        farther: bint = span_of(frame.planes) > span_of(frame.length)
        cut.axis = frame.planes_at if farther else frame.length_at
        cut.length = max(
            1, plan.limits.longest_span // 2 // llabs(frame.box.axes[cut.axis].position)
        )
    return cut


@cfunc
@nogil
def most_slots(plan: pointer[Plan], frame: pointer[Frame]) -> int64_t:
    """How many partial states there is room for, per output."""
    if not frame.stage.sweeps:
        return INT64_MAX
    return room(plan) // (frame.stage.state_bytes * extent(frame.box, kept_axes(frame.box)))


@cfunc
@nogil
def choose_cut(plan: pointer[Plan], frame: pointer[Frame], for_speed: bint) -> Cut:
    """What a right result needs and, with `for_speed`, what a quick one does."""
    stage, longest = frame.stage, longest_exact(plan, frame)
    if for_speed and stage.sweeps and has_short_planes(plan, frame):  # noqa: SIM102
        if most_slots(plan, frame) >= (2 + 2 * stage.maps) * frame.length.size:
            return lifting(bit(frame.length_at))
    inexact: bint = per_output(frame) > longest
    fold = fold_of(plan, frame) if for_speed else 1
    parts = parts_for_speed(plan, frame, inexact or fold > 1) if for_speed else 1
    if parts > 1:
        # Parts of one element would only leave the same work to the merge.
        parts = min(parts, most_slots(plan, frame) // fold - 1, per_output(frame) // 2)
    if inexact:
        parts = max(parts, ceil_div(per_output(frame), fold * longest))
    if per_output(frame) > 1 and (parts > 1 or fold > 1):
        return cut_into(frame, max(parts, 1), fold)
    return cut_for_span(plan, frame)


@cfunc
@nogil
def bytes_of_states(stage: pointer[Stage], box: Box, cut: Cut) -> int64_t:
    slots = extent(box, cut.lifted) * (slots_of(box, cut) if cut.axis >= 0 else 1)
    return (slots + stage.maps) * extent(box, kept_axes(box)) * stage.state_bytes


@cfunc
@nogil
def outermost(axes: uint64_t) -> cython.int:
    return count_bits((axes & (~axes + 1)) - 1)


@cfunc
@nogil
def fewest_outputs(plan: pointer[Plan], box: Box, kept: uint64_t) -> int64_t:
    """How many outputs a piece needs to read whole runs of memory."""
    inside = first_bits(box.rank)
    for at in range(box.rank):
        if has(kept, at):
            inside &= ~first_bits(at + 1)
    return ceil_div(plan.limits.shortest_run, extent(box, inside))


@cfunc
@nogil
def cut_into_pieces(
    plan: pointer[Plan], stage: pointer[Stage], box: Box, axes: uint64_t, pieces: int64_t
) -> Cut:
    """A loop along one of `axes`, towards that many pieces in all. It needs no merge if it can."""
    kept = axes & kept_axes(box) if stage.sweeps else axes
    reduced, outputs, cores = axes & ~kept, extent(box, kept), plan.machine.cores
    wanted = max(outputs // pieces, fewest_outputs(plan, box, kept) if reduced else 1)
    if outputs > wanted:
        at, parts = outermost(kept), ceil_div(outputs, wanted)
    else:
        # Fewer parts than pieces if their states would be too many: each part is then cut again.
        share = size_of(box) * itemsize_of(stage.dtypes[stage.lead]) // 512
        per_part = stage.state_bytes * extent(box, kept_axes(box))
        at, parts = outermost(reduced), (plan.limits.piece_bytes + share) // per_part
        others = kept_axes(box) & ~axes
        if parts < 2 and extent(box, others) > 1:  # Halving again and again would pile up states.
            at = outermost(others)
            length = max(1, box.axes[at].size * plan.limits.piece_bytes // (16 * per_part))
            return Cut(0, at, length, 1, True, box.axes[at].size // length >= cores)
        parts = max(2, min(pieces, parts))
    size = box.axes[at].size
    if parts > cores and not plan.shared:
        parts = round_up(parts, cores)
    length = even_length(size, parts, 1) if outputs <= wanted else max(1, size // parts)
    return Cut(0, at, length, 1, True, size // length >= min(cores, pieces))


@cfunc
@nogil
def cut_for_rider(plan: pointer[Plan], stage: pointer[Stage], box: Box, across: Box) -> Cut:
    """A loop along the outermost axis, if that leads to pieces which stay in cache."""
    limits, rider = plan.limits, stage + stage.rider.distance
    element_bytes = plan.signature.element_bytes
    smallest: int64_t = element_bytes  # The bytes of a piece with all its outer kept axes cut.
    for axis in box.axes[: box.rank]:
        if axis.reduced or smallest > element_bytes:
            smallest *= axis.size
    moved, cores = size_of(box) * element_bytes, plan.machine.cores
    # Threads that share one loop also keep each piece in one core's cache.
    is_shared: bint = cores > 1 and threads_for(plan, size_of(box) * stage.cost) > 1
    if not (box.rank and (is_shared or 2 * moved > 3 * limits.second_pass_bytes)):
        return lifting(0)
    if box.axes[0].reduced or 2 * smallest > limits.second_pass_bytes:
        return lifting(0)
    size, parts = box.axes[0].size, ceil_div(moved, limits.second_pass_bytes)
    parts = round_up(parts, cores) if is_shared else parts
    if across.axes[0].reduced:  # Rounding down the length can double the number of parts.
        affordable = room(plan) // (2 * rider.state_bytes * extent(across, kept_axes(across)))
        if affordable < 2:
            return lifting(0)
        if parts > affordable:  # Each part is then cut again.
            parts = affordable - affordable % cores if affordable > cores else affordable
    length = max(1, size // parts)
    return Cut(0, 0, length, 1, True, size // length >= cores)
