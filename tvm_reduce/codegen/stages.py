"""Schedule one tensor expression, and lower it to a statement that fits in a kernel's loops.

Stages are scheduled one at a time, not with `compute_at`, which drops the guard of an uneven
split and so reads past the end of a row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from .expressions import STAND_IN_FOR_OR, Expr, combine, index
from .nest import Buffer, Stmt

PART = "lane_0"
"""What `split` names the loop over the vectors of one step."""
_LOWER = tvm.transform.Sequential(
    [
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.VectorizeLoop(),
    ]
)


def schedule_of(tensors: Any) -> s_tir.Schedule:
    """A schedule for one `te.compute`, which may use the variables of the loops around it."""
    function = te.create_prim_func(list(tensors) if isinstance(tensors, Sequence) else [tensors])
    bound = list(function.params)
    tvm_ffi.structural_walk(function.body, (tirx.IterVar, lambda axis: bound.append(axis.var)))
    outer = tirx.analysis.undefined_vars(function.body, bound)
    closed = tirx.PrimFunc([*function.params, *outer], function.body, attrs=function.attrs)
    return s_tir.Schedule(closed, enable_check=False)


def vectorize(sch: s_tir.Schedule, loop: Any, lanes: int) -> None:
    """As unrolled vectors of the CPU's own width: LLVM handles wider masks badly on AVX2."""
    part, lane = sch.split(loop, [None, lanes])
    # Keeps a loop of one step from being dropped, as the masks are found by it.
    sch.annotate(part, "kept", 1)
    sch.unroll(part)
    sch.vectorize(lane)


def substitute(node: Any, values: Mapping[Expr, Expr]) -> Any:
    return tvm_ffi.structural_map(
        node, (tvm.ir.Var, lambda variable: values.get(variable, variable))
    )


def _redirect(statement: Stmt, target: Callable[[Buffer, Sequence[Expr]], Any]) -> Stmt:
    """Send each access for which `target` gives a (buffer, index) there instead."""

    def on_load(load: Expr) -> Expr:
        place = target(load.source, load.indices)
        return load if place is None else place[0][place[1]]

    def on_store(store: Stmt) -> Stmt:
        place = target(store.buffer, store.indices)
        return store if place is None else tirx.BufferStore(place[0], store.value, [place[1]])

    return tvm_ffi.structural_map(
        statement, [(tvm.ir.TensorLoad, on_load), (tirx.BufferStore, on_store)]
    )


def _lower(body: Stmt, buffers: Sequence[Buffer], places: Sequence[tuple[Buffer, Expr]]) -> Stmt:
    """Vectorise, with each of `buffers` laid out flat at its place."""

    def target(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Expr] | None:
        for own, (home, start) in zip(buffers, places):
            if own.same_as(buffer):
                row = indices[0] * own.ty.shape[1] + indices[1] if len(indices) > 1 else indices[0]
                return home, start + row
        return None

    function = tirx.PrimFunc([], _redirect(body, target))
    return _LOWER(tvm.IRModule({"main": function}))["main"].body


def elementwise(
    vectors: int,
    lanes: int,
    values: Callable[[Expr], Sequence[Expr]],
    places: Sequence[tuple[Buffer, Expr]],
) -> Stmt:
    """Compute some vectors of each of `values`, and store them at its (buffer, start)."""
    sch = schedule_of(
        te.compute((index(vectors * lanes),), lambda lane: tuple(values(lane)), "map")
    )
    (loop,) = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])  # All values share it.
    vectorize(sch, loop, lanes)
    function = sch.mod["main"]
    return _lower(function.body.block.body, function.params, places)


def factored(sch: s_tir.Schedule, homes: Sequence[Buffer]) -> Stmt:
    """What `rfactor` made of a fold, accumulating in `homes`. `merge_lanes` does the rest."""
    root = sch.mod["main"].body.block
    *partial, _write_back = root.body.seq
    body = partial[0] if len(partial) == 1 else tirx.SeqStmt(partial)
    body = tvm_ffi.structural_map(body, (STAND_IN_FOR_OR, lambda step: step.a | step.b))
    return _lower(body, root.alloc_buffers, [(home, index(0)) for home in homes])


def shuffle(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle(vectors, [tirx.const(lane, "int32") for lane in lanes])


def merge_lanes(kind: str, vector: Expr, outputs: Sequence[Sequence[int]]) -> Expr:
    """Fold the lanes that belong to each output, halving all of them at once.

    The shuffles are shared, so folding eight rows costs little more than folding two.
    """
    half = len(outputs[0]) // 2
    if not half:
        return vector
    name = tirx.Var("lanes", vector.ty)
    low = shuffle([name], [lane for own in outputs for lane in own[:half]])
    high = shuffle([name], [lane for own in outputs for lane in own[half:]])
    halved = [range(start, start + half) for start in range(0, half * len(outputs), half)]
    return merge_lanes(kind, tirx.Let(name, vector, combine(kind, low, high)), halved)


def span(start: Expr, lanes: int) -> Expr:
    """The index of `lanes` consecutive elements."""
    start = index(start) if isinstance(start, int) else start
    return tirx.Ramp(start, index(1), lanes) if lanes > 1 else start
