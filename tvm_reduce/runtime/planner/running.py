"""Run a plan whose kernels are all loaded."""

import cython
from cython import NULL, address, bint, cast, cfunc, declare, nogil, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    GEOMETRY_FIELDS,
    INTEGER_ARGUMENT,
    LAUNCH,
    LONGEST_GEOMETRY,
    LOOP,
    MOST_ARGUMENTS,
    MOST_SLOTS,
    NONE_ARGUMENT,
    ORIGIN_FIELD,
    RANK,
    REAL_ARGUMENT,
    SMALL_SCRATCH_BYTES,
    Allocator,
    Argument,
    Cursor,
    Kernel,
    Launcher,
    Plan,
    Releaser,
    SharedLoop,
    Step,
    Team,
    Wanter,
)

if not cython.compiled:
    from .messages import say, say_number
    from .numbers import has


@cfunc
@nogil
def address_of(cursor: pointer[Cursor], step: pointer[Step], array: cython.int) -> cython.p_char:
    return cursor.bases[step.arrays[array].slot] + step.arrays[array].offset


@cfunc
@nogil
def pass_integer(argument: pointer[Argument], integer: int64_t) -> cython.void:
    argument.kind, argument.padding, argument.value.integer = INTEGER_ARGUMENT, 0, integer


@cfunc
@nogil
def pass_scalars(
    plan: pointer[Plan], step: pointer[Step], arguments: pointer[Argument]
) -> cython.void:
    for scalar in range(step.stage.scalars):
        value, argument = plan.call.scalars[step.stage.scalar_picks[scalar]], arguments + scalar
        if has(step.stage.integer_scalars, scalar):
            pass_integer(argument, cast(int64_t, value))
        else:
            argument.kind, argument.padding, argument.value.real = REAL_ARGUMENT, 0, value


@cfunc
@nogil
def run_launch(cursor: pointer[Cursor], step: pointer[Step]) -> bint:
    arguments, result = declare(Argument[MOST_ARGUMENTS]), declare(Argument)
    geometry, count = step.geometry, 1 + step.count
    moved = declare(int64_t[LONGEST_GEOMETRY])
    if cursor.origin:  # Other threads may be reading the plan's own numbers.
        memcpy(moved, geometry, 8 * (GEOMETRY_FIELDS + RANK * count))
        moved[ORIGIN_FIELD] += cursor.origin
        geometry = moved
    pass_integer(arguments, cast(int64_t, geometry))
    for array in range(step.count):
        pass_integer(arguments + 1 + array, cast(int64_t, address_of(cursor, step, array)))
    if step.stage:
        pass_scalars(cursor.plan, step, arguments + count)
        count += step.stage.scalars
    if step.threads > 1:
        cast(Wanter, cursor.plan.machine.want_threads)(step.threads)
    result.kind = NONE_ARGUMENT
    return cast(Kernel, step.kernel)(NULL, arguments, count, address(result)) == 0


@cfunc
@nogil
def advance(cursor: pointer[Cursor], loop: pointer[Step], turns: int64_t) -> cython.void:
    for array in loop.arrays[: loop.count]:
        cursor.bases[array.slot] += turns * array.offset
    cursor.origin += turns * loop.position


@cfunc
@nogil
def run_turns(cursor: pointer[Cursor], loop: pointer[Step], first: int64_t, end: int64_t) -> bint:
    advance(cursor, loop, first)
    for _ in range(first, end):
        if not run_steps(cursor, loop.body):
            return False
        advance(cursor, loop, 1)
    advance(cursor, loop, -end)
    return True


@cfunc
@nogil
def run_share(share: cython.int, team: pointer[Team], closure: cython.p_void) -> cython.int:
    """One thread's turns of a loop, on scratch arrays of its own."""
    loop, common = (
        cast(pointer[SharedLoop], closure).loop,
        cast(pointer[SharedLoop], closure).cursor,
    )
    bases = declare(cython.p_char[MOST_SLOTS])
    for slot in range(common.plan.most_slots):
        bases[slot] = common.bases[slot]
        if slot >= loop.first_own_slot:
            bases[slot] += share * loop.own_bytes
    cursor = Cursor(common.plan, address(bases[0]), common.origin)
    first, end = loop.turns * share // team.shares, loop.turns * (share + 1) // team.shares
    return 0 if run_turns(address(cursor), loop, first, end) else -1


@cfunc
@nogil
def run_loop(cursor: pointer[Cursor], loop: pointer[Step]) -> bint:
    if loop.threads == 1:
        return run_turns(cursor, loop, 0, loop.turns)
    shared = SharedLoop(loop, cursor)
    cast(Wanter, cursor.plan.machine.want_threads)(loop.threads)
    return cast(Launcher, cursor.plan.machine.launch)(run_share, address(shared), 0) == 0


@cfunc
@nogil
def run_check(cursor: pointer[Cursor], step: pointer[Step]) -> bint:
    """The guard has left a count of invalid indices, and one of them."""
    if not cast(pointer[int64_t], address_of(cursor, step, 0))[0]:
        return True
    call = cursor.plan.call
    say(call, "target ")
    say_number(
        call, cast(pointer[int64_t], address_of(cursor, step, 1))[0], " is out of range for "
    )
    say_number(call, cursor.plan.size, " classes")
    call.error = "IndexError"
    return False


@cfunc
@nogil
def run_steps(cursor: pointer[Cursor], step: pointer[Step]) -> bint:
    succeeded: bint = True
    while step and succeeded:
        if step.kind == LAUNCH:
            succeeded = run_launch(cursor, step)
        elif step.kind == LOOP:
            succeeded = run_loop(cursor, step)
        else:
            succeeded = run_check(cursor, step)
        step = step.next
    return succeeded


@cfunc
@nogil
def run_with(plan: pointer[Plan], scratch: cython.p_char) -> bint:
    """`scratch` has 63 bytes more than the plan asks for."""
    bases, call = declare(cython.p_char[MOST_SLOTS]), plan.call
    for slot in range(plan.box.count):
        bases[slot] = call.views[slot].data
    bases[plan.box.count] = cast(cython.p_char, plan.constants)
    for slot in range(plan.box.count + 1, plan.most_slots):
        bases[slot] = scratch + (-cast(cython.size_t, scratch) & 63)
    cursor = Cursor(plan, address(bases[0]), 0)
    if run_steps(address(cursor), plan.steps):
        return True
    if not call.error:
        say(call, "a kernel refused its arguments")
        call.error = "RuntimeError"
    return False


@cfunc
@nogil
def run_plan(plan: pointer[Plan]) -> bint:
    """On false, the call has the error."""
    small = declare(cython.char[SMALL_SCRATCH_BYTES])
    if plan.scratch_bytes + 63 <= SMALL_SCRATCH_BYTES:
        return run_with(plan, small)
    scratch = cast(Allocator, plan.machine.allocate)(plan.scratch_bytes + 63)
    if not scratch:
        say(plan.call, "there is no memory for scratch space")
        plan.call.error = "MemoryError"
        return False
    succeeded: bint = run_with(plan, cast(cython.p_char, scratch))
    cast(Releaser, plan.machine.release)(scratch)
    return succeeded
