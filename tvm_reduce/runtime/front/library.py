"""What is kept between calls: each op's stages, its loaded kernels, and which calls are tuned."""

from typing import Any

import cython
from cython import NULL, bint, cast, cfunc, declare, exceptval, pointer
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.mem import PyMem_RawFree, PyMem_RawMalloc
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    DTYPES,
    GEOMETRY_FIELDS,
    MOST_STAGES,
    RANK,
    UNAVAILABLE,
    Entry,
    Machine,
    Plan,
    Signature,
    Stage,
    Step,
)

from tvm_reduce.dtypes import CODES

if not cython.compiled:
    from ..planner.binding import working_dtype
    from ..planner.numbers import itemsize_of

MOST_LAYOUTS = declare(cython.int, 1024)


@cython.final
@cython.cclass
class Routine:
    """An op on one dtype, as the planner sees it."""

    signature: Signature
    stages: Stage[MOST_STAGES]
    description: Any
    tuned_shapes: frozenset[tuple[int, ...]]
    by_layout: dict[bytes, Any]  # for those shapes: the tuned routine, or False
    fixed_kernels: dict[tuple[int, int, bytes], int]
    has_stages: bint
    entry: Entry  # of an exported library that has this routine, or none
    prebuilt: cython.p_void
    prebuilt_comes_first: bint
    result_dtype: cython.int  # that the call asks for, or -1
    refusal: str

    def __init__(self, description: Any, tuned_shapes: frozenset[tuple[int, ...]]) -> None:
        self.description, self.tuned_shapes = description, tuned_shapes
        self.signature, self.fixed_kernels = description.signature, {}
        self.by_layout = {}
        self.result_dtype, self.refusal = -1, description.stage.op.refusal
        if prebuilt := description.prebuilt:
            self.entry = cast(Entry, cast(cython.size_t, prebuilt.entry))
            self.prebuilt = cast(cython.p_void, cast(cython.size_t, prebuilt.address))
            self.prebuilt_comes_first = prebuilt.comes_first

    def add_stages(self) -> None:
        """Only when a call is planned here, as tracing them takes milliseconds."""
        stage_fields = self.description.stage_fields
        if len(stage_fields) > MOST_STAGES:
            raise ValueError(f"{self.description.stage} has too many stages")
        if not self.has_stages:  # Another thread may have added them, and be running them.
            for number in range(len(stage_fields)):
                self.stages[number] = stage_fields[number]
            self.has_stages = True


@cython.final
@cython.cclass
class Library:
    """The routines under one set of settings. `loader` describes them, and finds their kernels."""

    machine: Machine
    loader: Any
    routines: dict[Any, list[Any]]
    others: dict[Any, Routine]

    def __init__(self, loader: Any) -> None:
        self.loader, self.routines, self.others = loader, {}, {}
        self.machine.cores = loader.settings.limits.cores
        self.machine.allocate = cast(cython.size_t, PyMem_RawMalloc)  # So that tracemalloc sees it.
        self.machine.release = cast(cython.size_t, PyMem_RawFree)


library_in_use = declare(Library, None)
make_loader = declare(object, None)


def load_with(current_loader: Any) -> None:
    global make_loader
    make_loader = current_loader


def use(library: Library | None) -> None:
    """With None, the next call starts again from the current settings."""
    global library_in_use
    library_in_use = library


@cfunc
def current_library() -> Library:
    global library_in_use
    if library_in_use is None:
        library_in_use = Library(make_loader())
    return library_in_use


@cfunc
def routine_for(library: Library, op: Any, dtype: cython.int) -> Routine:
    by_dtype: list[Any] | None = library.routines.get(op)
    if by_dtype is None:
        by_dtype = library.routines[op] = [None] * DTYPES
    if by_dtype[dtype] is None:
        routine = Routine(*library.loader.describe(op, dtype))
        routine.result_dtype = CODES.get(op.result_dtype, -1)
        by_dtype[dtype] = routine
    return cast(Routine, by_dtype[dtype])


@cfunc
def working_routine(library: Library, op: object, dtype: cython.int, out: cython.int) -> Routine:
    """The one that is accurate enough for the op's result, and for `out` unless that is -1."""
    routine = routine_for(library, op, dtype)
    first, asked = routine.signature.inputs, routine.result_dtype
    if asked >= 0:
        dtype = working_dtype(dtype, routine.signature.operands[first], asked)
        routine = routine_for(library, op, dtype)
    if out >= 0:
        routine = routine_for(
            library, op, working_dtype(dtype, routine.signature.operands[first], out)
        )
    return routine


@cfunc
def other_routine(library: Library, stage: object, call: object) -> Routine:
    """One that starts from any stage, or has the decisions that were tuned for one call."""
    if (stage, call) not in library.others:
        library.others[stage, call] = Routine(*library.loader.describe_stage(stage, call))
    return library.others[stage, call]


@cfunc
def shape_of_call(plan: pointer[Plan]) -> tuple[int, ...]:
    return tuple([plan.box.axes[at].size for at in range(plan.box.rank)])


@cfunc
def layout_of_call(plan: pointer[Plan]) -> tuple[Any, ...]:
    """All that tells one tuned call from another."""
    box, strides = plan.box, []
    for array in range(plan.signature.inputs + plan.signature.results):
        size = itemsize_of(box.arrays[array].dtype)
        strides.append(tuple([box.axes[at].strides[array] // size for at in range(box.rank)]))
    reduced = tuple([at for at in range(box.rank) if box.axes[at].reduced])
    has_out = bool(plan.call.given >> plan.signature.inputs & 1)
    return shape_of_call(plan), reduced, tuple(strides), has_out


@cfunc
def packed_layout(plan: pointer[Plan]) -> bytes:
    """It tells calls apart as `layout_of_call` does, without building its tuples."""
    box, arrays = plan.box, plan.signature.inputs + plan.signature.results
    packed = PyBytes_FromStringAndSize(NULL, 8 * (1 + arrays + box.rank * (1 + arrays)))
    numbers = cast(pointer[int64_t], cast(cython.p_char, packed))
    numbers[0] = plan.call.given
    for array in range(arrays):
        numbers[1 + array] = box.arrays[array].dtype
    for at in range(box.rank):
        numbers += 1 + arrays
        numbers[0] = 2 * box.axes[at].size + box.axes[at].reduced
        for array in range(arrays):
            numbers[1 + array] = box.axes[at].strides[array]
    return packed


@cfunc
def tuned_routine(library: Library, routine: Routine, plan: pointer[Plan]) -> Routine:
    """The routine with the decisions for just this call, if it was in a tuned workload."""
    if shape_of_call(plan) not in routine.tuned_shapes:
        return routine
    key = packed_layout(plan)
    found: Any = routine.by_layout.get(key)
    if found is None:
        call = library.loader.tuned_call(routine.description, layout_of_call(plan))
        found = other_routine(library, routine.description.stage, call) if call else False
        if len(routine.by_layout) >= MOST_LAYOUTS:
            routine.by_layout.clear()
        routine.by_layout[key] = found
    return found or routine


@cfunc
def geometry_of(step: pointer[Step]) -> bytes:
    size = 8 * (GEOMETRY_FIELDS + RANK * (step.count + 1))
    return PyBytes_FromStringAndSize(cast(cython.p_char, step.geometry), size)


@cfunc
@exceptval(0)
def load_kernel(library: Library, routine: Routine, step: pointer[Step]) -> cython.size_t:
    """It may be built first. The tables get its address for later calls."""
    loader, description = library.loader, routine.description
    if not step.stage:
        entry = library.machine.copies[step.variant // DTYPES] + step.variant % DTYPES
        entry[0] = loader.load(description, None, step.variant, b"")
        return entry[0]
    if step.fixed:
        key = (step.stage.number, step.variant, geometry_of(step))
        if key not in routine.fixed_kernels:
            routine.fixed_kernels[key] = loader.load(description, *key)
        return routine.fixed_kernels[key]
    step.stage.kernels[step.variant] = loader.load(
        description, step.stage.number, step.variant, b""
    )
    return step.stage.kernels[step.variant]


@cfunc
@exceptval(-1)
def load_kernels(library: Library, routine: Routine, plan: pointer[Plan]) -> cython.int:
    """Returns whether it could. If not, the routine's exported library can take the call."""
    if not library.machine.launch:
        library.machine.want_threads, library.machine.launch = library.loader.launcher()
    step = plan.launches
    while step:
        if not step.kernel or (step.kernel == UNAVAILABLE and not routine.prebuilt):
            step.kernel = load_kernel(library, routine, step)
        if step.kernel == UNAVAILABLE:
            return False
        step = step.next_launch
    return True
