"""How large a kernel's tiles are, how far it prefetches, and how many threads it can use."""

import cython
from cython import cfunc, nogil, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    FAR,
    SHORT_ROWS,
    TILE_CAPACITY,
    Axis,
    Frame,
    Plan,
)

if not cython.compiled:
    from .frames import is_columns, per_output, rereads
    from .numbers import ceil_div, count_bits, first_bits, gcd, log_itemsize, round_up


@cfunc
@nogil
def group_of(frame: pointer[Frame]) -> int64_t:
    """Outputs that are computed together."""
    if is_columns(frame) or frame.pattern == SHORT_ROWS:
        return frame.stage.lanes * frame.decisions.vectors
    return frame.decisions.rows


@cfunc
@nogil
def tile_of(plan: pointer[Plan], frame: pointer[Frame]) -> int64_t:
    """Outputs per tile."""
    outputs, group, cores = frame.kept.size, group_of(frame), plan.machine.cores
    if frame.is_tiny and outputs <= frame.stage.capacity:
        return frame.stage.capacity
    capacity = outputs if frame.pattern == SHORT_ROWS else frame.stage.capacity
    resident = per_output(frame)
    if is_columns(frame) and not rereads(frame.stage):
        resident = min(resident, frame.decisions.block)
    inputs = count_bits(frame.stage.elements & first_bits(frame.stage.inputs))
    fitting = (frame.decisions.tile << 10) // (resident * frame.itemsize * inputs)
    tiles = ceil_div(outputs, max(group, min(capacity, fitting) // group * group))
    if frame.threads > 1 and tiles * frame.repeats < 16 * cores:
        tiles = round_up(tiles, cores // gcd(cores, frame.repeats))
    return round_up(ceil_div(outputs, tiles), group)


@cfunc
@nogil
def in_elements(frame: pointer[Frame], size: int64_t) -> int64_t:
    return size >> log_itemsize(frame.stage.dtypes[frame.stage.lead])


@cfunc
@nogil
def lead_stride(frame: pointer[Frame], axis: Axis) -> int64_t:
    return in_elements(frame, axis.strides[frame.stage.lead])


@cfunc
@nogil
def ahead_in_columns(frame: pointer[Frame], tile: int64_t, near: int64_t) -> int64_t:
    row = lead_stride(frame, frame.length)
    if frame.decisions.prefetch == FAR and rereads(frame.stage):
        return tile if tile < frame.kept.size else row * frame.length.size
    if frame.decisions.prefetch == FAR:
        return row * frame.decisions.block
    if frame.kept.size > TILE_CAPACITY:
        return near // 4
    # A fold reads a block of rows at a time; a map goes through memory in order.
    return row * frame.decisions.block if frame.stage.sweeps else near


@cfunc
@nogil
def ahead_of(frame: pointer[Frame], tile: int64_t) -> int64_t:
    """Elements between a load and its prefetch."""
    if frame.is_tiny:
        return 0
    near, group = in_elements(frame, frame.decisions.distance), group_of(frame)
    if is_columns(frame):
        return ahead_in_columns(frame, tile, near)
    if frame.pattern == SHORT_ROWS or frame.kept.size == 1:
        return near
    if frame.decisions.prefetch == FAR:
        return tile * lead_stride(frame, frame.kept)
    if frame.length.size < near or group > 1:
        return round_up(ceil_div(near, frame.length.size), group) * lead_stride(frame, frame.kept)
    return near


@cfunc
@nogil
def strips_of(frame: pointer[Frame]) -> int64_t:
    """How many threads can share a row of columns. Each write contends for the edges."""
    narrowest_bytes = 512
    writes = frame.stage.maps + frame.stage.writes_twice
    return frame.kept.size * frame.itemsize // (narrowest_bytes << writes)


@cfunc
@nogil
def threads_of(frame: pointer[Frame]) -> int64_t:
    if is_columns(frame) and frame.stage.maps:
        return min(frame.threads, frame.repeats * max(1, strips_of(frame)))
    return frame.threads
