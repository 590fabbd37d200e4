"""The way from a public function to its kernels: read, plan, allocate and run."""

import builtins
from typing import Any

import cython
import numpy as np
from cython import NULL, address, bint, cast, cfunc, declare, exceptval, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    ALONG,
    DTYPES,
    MOST_ARRAYS,
    MOST_AXES,
    Call,
    Entry,
    Plan,
)

if not cython.compiled:
    from ..planner.calls import bind_call, plan_call
    from ..planner.memory import free_plan, start_plan
    from ..planner.numbers import bit, has
    from ..planner.running import run_plan
    from .library import (
        Library,
        Routine,
        current_library,
        load_kernels,
        other_routine,
        tuned_routine,
        working_routine,
    )
    from .reading import (
        is_array,
        is_writable,
        only_needs_gradient,
        read,
        read_axes,
        read_scalars,
        tensors,
    )
    from .results import new_array, new_scalar, new_tensor

run_unusual = declare(object, None)
run_variant = declare(object, None)
ONE = declare(object, 1)  # Any other way to say 1 takes the longer way, to the same op.
is_diverted = declare(bint, False)


def connect(unusual: Any, variant: Any) -> None:
    """They take the calls that `run` cannot read, and those of `run_keywords` with a keyword."""
    global run_unusual, run_variant
    run_unusual, run_variant = unusual, variant


def divert(every_call: bool) -> None:
    global is_diverted
    is_diverted = every_call


@cfunc
def error_of(call: pointer[Call]) -> Any:
    kind, message = call.error.decode(), cast(cython.p_char, call.message).decode()
    if kind != "AxisError":
        return getattr(builtins, kind)(message)
    ndim, axes = call.views[0].ndim, [call.axes[place] for place in range(call.axis_count)]
    wrong = [axis for axis in axes if not -ndim <= axis < ndim]
    return np.exceptions.AxisError(wrong[0], ndim, message.partition(" ")[0])


@cfunc
def read_call(
    call: pointer[Call],
    library: Library,
    op: object,
    x: object,
    out: object,
    parameters: tuple[Any, ...],
    is_plain: bint,
) -> Routine | None:
    """The arrays. Returns the routine for their dtypes, or None if one cannot be read as it is."""
    if x is None or not read(x, call.views, is_plain):
        return None
    dtype = call.views[0].dtype % DTYPES
    routine = working_routine(library, op, dtype, -1)
    inputs = routine.signature.inputs
    has_tensors: bint = not is_array(x)
    if len(parameters) != inputs - 1:
        raise TypeError(f"{op} takes {inputs - 1} arrays after x")
    for array in range(1, inputs):
        if not read(parameters[array - 1], call.views + array, is_plain):
            return None
        has_tensors |= not (parameters[array - 1] is None or is_array(parameters[array - 1]))
    for array in range(inputs, inputs + routine.signature.results):
        replaced = routine.signature.operands[array].replaces
        if replaced and not is_writable(parameters[replaced - 1]):
            return None
    call.given = 0
    if out is not None:
        if not (read(out, call.views + inputs, is_plain) and is_writable(out)):
            return None
        call.given, has_tensors = bit(inputs), has_tensors or not is_array(out)
        routine = working_routine(library, op, dtype, call.views[inputs].dtype)
    return None if has_tensors and not is_plain and tensors.is_watched() else routine


@cfunc
@exceptval(-1)
def read_arguments(
    call: pointer[Call],
    routine: Routine,
    op: object,
    axis: object,
    option: object,
    scalars: tuple[Any, ...],
    form: Any,
) -> cython.int:
    call.form = routine.signature.form if form is None else form
    read_axes(call, axis, option)
    return read_scalars(call, address(routine.signature), op, scalars)


@cfunc
@exceptval(-1)
def launch_all(plan: pointer[Plan], prebuilt: Routine | None) -> cython.int:
    """Run the plan, or else have an exported library plan and run the call."""
    entry: Entry = NULL if prebuilt is None else prebuilt.entry
    tables = NULL if prebuilt is None else prebuilt.prebuilt
    plan.call.is_allocated = True
    if plan.elements < 1 << 14:  # Taking the GIL back could take far longer than the call.
        succeeded: bint = entry(tables, plan.call) if entry else run_plan(plan)
    else:
        with cython.nogil:
            succeeded = entry(tables, plan.call) if entry else run_plan(plan)
    if not succeeded:
        raise error_of(plan.call)
    return 0


@cfunc
@exceptval(-1)
def announce_writes(plan: pointer[Plan], out: object, parameters: tuple[Any, ...]) -> cython.int:
    for array in range(plan.signature.inputs, plan.signature.inputs + plan.signature.results):
        if has(plan.call.given, array):
            replaced = plan.signature.operands[array].replaces
            written = parameters[replaced - 1] if replaced else out
            if written is not None and not is_array(written):
                tensors.before_writing(written)
    return 0


@cfunc
def new_result(
    plan: pointer[Plan], array: cython.int, as_tensor: bint, number: pointer[int64_t]
) -> object:
    """None if it will be a NumPy scalar, whose value goes to `number` first."""
    view = plan.call.views + array
    if as_tensor:
        return new_tensor(view)
    if view.ndim:
        return new_array(view)
    view.data = cast(cython.p_char, number)
    return None


@cfunc
def compute(plan: pointer[Plan], prebuilt: Routine | None, as_tensor: bint, out: object) -> object:
    """The only result, or a tuple of them all. Those that replace an input do not count."""
    first, count, views = plan.signature.inputs, plan.signature.results, plan.call.views
    numbers = declare(int64_t[MOST_ARRAYS])
    if plan.signature.operands[first].replaces:
        launch_all(plan, prebuilt)
        return None
    result = new_result(plan, first, as_tensor, numbers) if out is None else out
    if count == 1 or plan.signature.operands[first + 1].replaces:
        launch_all(plan, prebuilt)
        return new_scalar(views + first) if result is None else result
    results = [result]
    for place in range(1, count):
        results.append(new_result(plan, first + place, as_tensor, numbers + place))
    launch_all(plan, prebuilt)
    for place in range(count):
        if results[place] is None:
            results[place] = new_scalar(views + first + place)
    return tuple(results)


@cfunc
def bind(plan: pointer[Plan], library: Library, routine: Routine) -> Routine:
    """Returns the routine for just this call."""
    plan.call.is_allocated, plan.result_dtype = False, routine.result_dtype
    if not bind_call(plan, address(routine.signature)):
        raise error_of(plan.call)
    return tuned_routine(library, routine, plan) if routine.tuned_shapes else routine


@cfunc
@exceptval(-1)
def make_plan(plan: pointer[Plan], routine: Routine) -> cython.int:
    if not routine.has_stages:
        routine.add_stages()
    if not plan_call(plan, routine.stages):
        raise error_of(plan.call)
    return 0


@cfunc
def execute(
    call: pointer[Call],
    library: Library,
    routine: Routine,
    as_tensor: bint,
    out: object,
    parameters: tuple[Any, ...],
) -> object:
    plan = declare(Plan)
    start_plan(address(plan), call, address(library.machine))
    plan.reuses_pages = not as_tensor
    try:
        routine = bind(address(plan), library, routine)
        runs_here: bint = not routine.prebuilt_comes_first
        if runs_here:
            make_plan(address(plan), routine)
            runs_here = not plan.lacks_kernels or load_kernels(library, routine, address(plan))
        if call.given:
            announce_writes(address(plan), out, parameters)
        result: Any = compute(address(plan), None if runs_here else routine, as_tensor, out)
        if routine.refusal and plan.elements and result.min() < 0:
            raise ValueError(routine.refusal)
        return result
    finally:
        free_plan(address(plan))


@cfunc
def run_op(
    op: Any,
    x: Any,
    axis: Any,
    option: Any,
    out: Any,
    scalars: tuple[Any, ...],
    parameters: tuple[Any, ...],
    form: Any,
) -> Any:
    call, library = declare(Call), current_library()
    routine = (
        None if is_diverted else read_call(address(call), library, op, x, out, parameters, False)
    )
    if routine is None and out is None and not op.updates and only_needs_gradient(x, parameters):
        return tensors.record(op.saving or op, x, axis, option, out, scalars, parameters, form)
    if routine is None:
        return run_unusual(op, x, axis, option, out, scalars, parameters, form)
    read_arguments(address(call), routine, op, axis, option, scalars, form)
    return execute(address(call), library, routine, not is_array(x), out, parameters)


def run(
    op: Any,
    x: Any,
    axis: Any = None,
    option: Any = False,
    out: Any = None,
    scalars: tuple[Any, ...] = (),
    parameters: tuple[Any, ...] = (),
    form: Any = None,
) -> Any:
    """Run an op. `option` is `keepdims`, or the number of groups; `form` is the op's by default."""
    return run_op(op, x, axis, option, out, scalars, parameters, form)


def run_keywords(
    op: Any,
    x: Any,
    axis: Any,
    option: Any,
    out: Any,
    scalars: tuple[Any, ...],
    dtype: Any,
    where: Any,
    weights: Any = None,
    initial: Any = None,
    temperature: Any = 1,
) -> Any:
    """Run an op of x alone, or the variant of it that the keywords ask for."""
    if (
        dtype is None
        and where is None
        and weights is None
        and initial is None
        and temperature is ONE
    ):
        return run_op(op, x, axis, option, out, scalars, (), None)
    return run_variant(
        op, x, axis, option, out, scalars, dtype, where, weights, initial, temperature
    )


@cfunc
def read_plain(call: pointer[Call], library: Library, site: Any) -> Routine:
    routine = read_call(call, library, site.op, site.x, site.out, site.parameters, True)
    if routine is None:
        raise TypeError("an array has a layout or dtype that tvm_reduce cannot read")
    read_arguments(call, routine, site.op, site.axis, site.option, site.scalars, site.form)
    return routine


def run_plain(site: Any) -> Any:
    """`run`, for the arguments in `site`, whose arrays Python has checked and converted."""
    call, library = declare(Call), current_library()
    routine = read_plain(address(call), library, site)
    return execute(address(call), library, routine, not is_array(site.x), site.out, site.parameters)


def run_stage(
    stage: Any, arrays: list[Any], axes: Any, keepdims: bool, scalars: tuple[float, ...], block: Any
) -> Any:
    """Run one stage on its plain inputs, into NumPy arrays.

    If x is part of a larger array, `block` has the shape of that and where in it x starts.
    """
    call, library = declare(Call), current_library()
    routine = other_routine(library, stage, "")
    whole_shape, corner = declare(int64_t[MOST_AXES]), declare(int64_t[MOST_AXES])
    for array in range(routine.signature.inputs):
        if not read(arrays[array], call.views + array, True):
            raise TypeError("an array has a layout or dtype that tvm_reduce cannot read")
    read_arguments(address(call), routine, stage.op, axes, keepdims, scalars, ALONG)
    call.given, call.corner = 0, corner
    call.whole_shape = whole_shape if block else NULL
    for dim in range(call.views[0].ndim if block else 0):
        whole_shape[dim], corner[dim] = block[0][dim], block[1][dim]
    return execute(address(call), library, routine, False, None, ())
