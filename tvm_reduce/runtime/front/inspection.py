"""Plans and bindings as Python data. Nothing is built, allocated or run."""

from typing import Any

import cython
from cython import NULL, address, cfunc, declare, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    LAUNCH,
    LOOP,
    MOST_AXES,
    OUTPUT,
    PARAMETER,
    Call,
    Mapping,
    Plan,
    Signature,
    Step,
)

if not cython.compiled:
    from ..planner.calls import bind_axes
    from ..planner.forms import map_role
    from ..planner.memory import free_plan, start_plan
    from ..planner.numbers import bit
    from .entries import bind, error_of, make_plan, read_plain
    from .library import current_library, geometry_of, layout_of_call, working_routine
    from .reading import is_array, read_axes
    from .results import tuple_of


@cfunc
def steps_from(step: pointer[Step]) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    while step:
        if step.kind == LAUNCH:
            number = step.stage.number if step.stage else None
            fields = {"stage": number, "variant": step.variant, "fixed": step.fixed}
            steps.append({"threads": step.threads, "geometry": geometry_of(step), **fields})
        elif step.kind == LOOP:
            steps.append(
                {"threads": step.threads, "turns": step.turns, "body": steps_from(step.body)}
            )
        step = step.next
    return steps


def plan_of(site: Any, into_out: bool) -> dict[str, Any]:
    """With `into_out`, as if the call had an `out` that is laid out like its result."""
    call, plan, library = declare(Call), declare(Plan), current_library()
    routine = read_plain(address(call), library, site)
    start_plan(address(plan), address(call), address(library.machine))
    plan.reuses_pages = is_array(site.x)
    try:
        if into_out:
            bind(address(plan), library, routine)  # This lays the result out.
            call.given |= bit(routine.signature.inputs)
        routine, x = bind(address(plan), library, routine), call.views[0]
        make_plan(address(plan), routine)
        return {
            "description": routine.description,
            "layout": layout_of_call(address(plan)),
            "x": (
                x.dtype,
                tuple_of(x.shape, x.ndim),
                [x.strides[i] * x.unit for i in range(x.ndim)],
            ),
            "scratch_bytes": plan.scratch_bytes,
            "steps": steps_from(plan.steps),
        }
    finally:
        free_plan(address(plan))


def stage_of(op: Any, dtype: int) -> Any:
    """The one whose kernels a call runs."""
    return working_routine(current_library(), op, dtype, -1).description.stage


@cfunc
def dims_of(plan: pointer[Plan], role: cython.int) -> tuple[int, list[int]]:
    mapping = declare(Mapping)
    map_role(plan, role, address(mapping))
    return mapping.ndim, [mapping.dims[at] for at in range(plan.box.rank)]


def line_up(form: int, across: bool, ndim: int, axis: Any, option: Any) -> tuple[Any, ...]:
    """For any x of that rank: the reduced axes, the one that is split, and each role's dims."""
    call, plan, signature = declare(Call), declare(Plan), declare(Signature)
    shape = declare(int64_t[MOST_AXES])
    if ndim > MOST_AXES:
        raise ValueError(f"x has more than {MOST_AXES} dimensions")
    call.form, signature.across = form, across
    read_axes(address(call), axis, option)
    call.views[0].ndim, call.views[0].shape = ndim, shape
    for dim in range(call.views[0].ndim):
        shape[dim] = 0
    start_plan(address(plan), address(call), NULL)
    try:
        if not bind_axes(address(plan), address(signature)):
            raise error_of(address(call))
        reduced = tuple([at for at in range(plan.box.rank) if plan.box.axes[at].reduced])
        return (
            reduced,
            plan.channel,
            dims_of(address(plan), OUTPUT),
            dims_of(address(plan), PARAMETER),
        )
    finally:
        free_plan(address(plan))
