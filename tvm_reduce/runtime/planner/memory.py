"""The memory that a plan takes: its own, and the scratch space that it asks for."""

import cython
from cython import NULL, address, cast, cfunc, nogil, pointer
from cython.cimports.libc.setjmp import longjmp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    ARENA_BYTES,
    MESSAGE_BYTES,
    MOST_SLOTS,
    Array,
    Call,
    Machine,
    Plan,
)

if not cython.compiled:
    from .numbers import itemsize_of, round_up


@cfunc
@nogil
def start_plan(plan: pointer[Plan], call: pointer[Call], machine: pointer[Machine]) -> cython.void:
    """Whoever starts a plan must free it."""
    plan.call, plan.machine, plan.result_dtype = call, machine, -1
    plan.steps = plan.launches = NULL
    plan.end, plan.end_of_launches = address(plan.steps), address(plan.launches)
    plan.lacks_kernels = plan.shared = plan.reuses_pages = False
    plan.scratch_bytes = plan.used.scratch = plan.loops = 0
    plan.free = cast(cython.p_char, plan.arena)
    plan.limit = plan.free + ARENA_BYTES
    plan.chunks = NULL
    call.error, call.message[0] = NULL, 0


@cfunc
@nogil
def free_plan(plan: pointer[Plan]) -> cython.void:
    while plan.chunks:
        chunk = plan.chunks
        plan.chunks = cast(cython.pp_void, chunk[0])
        free(chunk)


@cfunc
@nogil
def refuse(plan: pointer[Plan], error: cython.p_const_char) -> cython.void:
    """Stop planning, and return from `setjmp`. The call's message is already written."""
    plan.call.error = error
    longjmp(plan.escape, 1)


@cfunc
@nogil
def run_out_of_memory(plan: pointer[Plan]) -> cython.void:
    snprintf(plan.call.message, MESSAGE_BYTES, "there is no memory to plan this call")
    refuse(plan, "MemoryError")


@cfunc
@nogil
def add_chunk(plan: pointer[Plan], size: int64_t) -> cython.void:
    chunk = cast(cython.pp_void, malloc(8 + size))
    if not chunk:
        run_out_of_memory(plan)
    chunk[0], plan.chunks = plan.chunks, chunk
    plan.free = cast(cython.p_char, chunk + 1)
    plan.limit = plan.free + size


@cfunc
@nogil
@cython.inline
def take(plan: pointer[Plan], size: int64_t) -> cython.p_void:
    """Memory that lasts as long as the plan. `size` is a multiple of 8."""
    if plan.limit - plan.free < size:
        add_chunk(plan, size + 4 * ARENA_BYTES)
    plan.free += size
    return plan.free - size


@cfunc
@nogil
def take_numbers(plan: pointer[Plan], count: cython.int) -> pointer[int64_t]:
    return cast(pointer[int64_t], take(plan, 8 * count))


@cfunc
@nogil
def scratch_array(plan: pointer[Plan], dtype: cython.int, count: int64_t) -> Array:
    """It lasts until `plan.used` is set back."""
    array = Array(plan.used.slots, dtype, plan.used.scratch)
    plan.used.slots += 1
    plan.used.scratch += round_up(count * itemsize_of(dtype), 64)
    if plan.used.slots > MOST_SLOTS:
        run_out_of_memory(plan)
    plan.most_slots = max(plan.most_slots, plan.used.slots)
    plan.scratch_bytes = max(plan.scratch_bytes, plan.used.scratch)
    return array


@cfunc
@nogil
def room(plan: pointer[Plan]) -> int64_t:
    """The scratch space that one decision may take. It leaves as much for those that follow."""
    spare = 0 if plan.shared else (plan.budget - plan.used.scratch) // 2
    return max(spare, plan.limits.piece_bytes)
