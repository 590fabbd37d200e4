"""Dask arrays: each block becomes a partial state, and Dask's tree merges the states."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from ..calls import dispatch
from ..calls.arrays import plain
from ..calls.forms import Form, bind
from ..calls.prepared import step_for
from ..dtypes import numpy_dtype
from ..maths.declare import Role
from ..planning import states
from ..planning.pieces import Array, Job, empty_in_order, memory_order, numbered
from ..planning.planner import Step
from ..runtime import threads


def _record_type(step: Step) -> np.dtype[Any]:
    """Several arrays travel between tasks as the fields of one."""
    return np.dtype([(name, numpy_dtype(dtype)) for name, _, dtype in step.program.results])


def _packed(step: Step, fields: Sequence[Array]) -> Array:
    packed = np.empty(np.shape(fields[0]), _record_type(step))
    for name, field in zip(packed.dtype.names or (), fields):
        packed[name] = field
    return packed


def _fields(packed: Array) -> list[Array]:
    return [packed[name].copy() for name in packed.dtype.names or ()]


@dataclass(frozen=True)
class _Tasks:
    """What runs on the workers. Each takes one core, as Dask runs a task on every core."""

    step: Step
    axes: tuple[int, ...]
    scalars: tuple[float, ...]
    shape: tuple[int, ...]

    def _job(self, step: Step, arrays: dict[str, Array]) -> Job:
        named = {each.name: value for each, value in zip(self.step.program.scalars, self.scalars)}
        return Job.whole(step, arrays, self.axes, named, self.shape)

    def whole(self, block: Any) -> Array:
        with threads.alone():
            results = dispatch.run(
                self.step.op, ("along", self.axes, True, tuple), block, self.scalars
            )
        return (
            results
            if self.step.program.maps
            else _packed(self.step, results if type(results) is tuple else [results])
        )

    def reduce(self, block: Any, block_info: Any) -> Array:
        step, block = self.step.partial, plain(block, "a block of x")
        job = self._job(step, {"x": block})
        corner = (start for start, _ in block_info[0]["array-location"])
        origin = sum(start * stride for start, stride in zip(corner, job.positions))
        fields = [
            empty_in_order(job.output_shape, each.dtype, memory_order(block))
            for each in step.program.results
        ]
        with threads.alone():
            job._replace(origin=origin).derived(step, numbered("result", fields)).run()
        return _packed(step, fields)

    def _finished(self, step: Step, parts: Array) -> Array:
        with threads.alone():
            return _packed(step, states.finish(self._job(step, {"x": parts}), _fields(parts)))

    def merge(self, parts: Array, **_: Any) -> Array:
        return self._finished(self.step.partial, parts)

    def finish(self, parts: Array) -> Array:
        return self._finished(self.step, parts)

    def apply(self, block: Any, state: Array) -> Array:
        step, block = self.step._replace(stage="apply"), plain(block, "a block of x")
        result = empty_in_order(
            block.shape, next(iter(step.program.results)).dtype, memory_order(block)
        )
        with threads.alone():
            self._job(step, {"x": block}).derived(
                step, numbered("state", _fields(state)) | {"result0": result}
            ).run()
        return result


def _as_declared(block: Any, dtype: np.dtype[Any], expected: tuple[int, ...]) -> Array:
    """Dask does not check its blocks, and counts and flat indices come from the metadata."""
    array = plain(block, "a block of x")
    if array.shape != expected:
        raise ValueError(
            f"a block of x has shape {array.shape}, but x.chunks says {expected}; "
            "give map_blocks the right chunks, or call x.compute_chunk_sizes()"
        )
    if not np.can_cast(array.dtype, dtype):
        raise TypeError(
            f"a block of x has dtype {array.dtype}, which x.dtype, {dtype}, cannot hold; "
            "give map_blocks the right dtype"
        )
    return array.astype(dtype, copy=False)


def _checked(block: Any, block_info: Any) -> Array:
    return _as_declared(block, block_info[None]["dtype"], block_info[None]["chunk-shape"])


def _unchanged(block: Array, **_: Any) -> Array:
    return block


def _blockwise(
    function: Callable[..., Array], dtype: np.dtype[Any], *arrays: Any, **options: Any
) -> Any:
    return da.map_blocks(
        function, *arrays, meta=np.empty((0,) * arrays[0].ndim, dtype), dtype=dtype, **options
    )


def run(
    op: str, form: Form, x: Any, scalars: tuple[float, ...], out: Any, parameters: Sequence[Any]
) -> Any:
    """`dispatch.run`, lazily."""
    if parameters or out is not None:
        raise TypeError(
            "on a Dask array, only the reductions and the softmax family work, without out"
        )
    if any(math.isnan(size) for size in x.shape):
        raise ValueError("x has chunks of unknown size; call x.compute_chunk_sizes() first")
    plain(x._meta, "x")
    binding, step = bind(form, x.shape), step_for(op, x.dtype.name)
    if not x.size:
        results = dispatch.run(op, form, np.empty(x.shape, x.dtype), scalars)
        return tuple(map(da.asarray, results)) if type(results) is tuple else da.asarray(results)
    x = _blockwise(_checked, x.dtype, x)
    if any(0 in sizes for sizes in x.chunks):
        x = x.rechunk(tuple(tuple(size for size in sizes if size) for sizes in x.chunks))

    axes, maps = binding.axes, step.program.maps
    tasks, dtype = _Tasks(step, axes, scalars, x.shape), _record_type(step)
    reduced = tuple(
        (1,) * len(sizes) if axis in axes else sizes for axis, sizes in enumerate(x.chunks)
    )
    if all(x.numblocks[axis] == 1 for axis in axes):
        packed = _blockwise(
            tasks.whole, dtype[0] if maps else dtype, x, chunks=x.chunks if maps else reduced
        )
    else:
        parts = _blockwise(tasks.reduce, _record_type(step.partial), x, chunks=reduced)
        merged = da.reduction(
            parts,
            _unchanged,
            tasks.merge,
            axes,
            keepdims=True,
            dtype=parts.dtype,
            name=op,
            meta=parts._meta,
        )
        if maps:
            packed = _blockwise(tasks.apply, dtype[0], x, merged, chunks=x.chunks)
        else:
            packed = _blockwise(tasks.finish, dtype, merged)
    if maps:
        return packed
    packed = (
        packed if binding.result_shape == binding.view_of(Role.OUTPUT) else packed.squeeze(axes)
    )
    results = tuple(packed[name] for name in dtype.names or ())
    return results if len(results) > 1 else results[0]
