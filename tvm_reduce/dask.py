"""Dask arrays: each block becomes a partial state, and Dask's tree merges the states."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from .dtypes import numpy_dtype
from .expr.program import Role
from .ops.declare import Form
from .ops.stages import Stage, field_name
from .runtime import arrays, dispatch, threads
from .runtime.arrays import Array
from .runtime.dispatch import Site
from .runtime.plans import bind


def _record_type(stage: Stage) -> np.dtype[Any]:
    """Several arrays travel between tasks as the fields of one."""
    return np.dtype([(name, numpy_dtype(dtype)) for name, _, dtype in stage.program.results])


def _packed(stage: Stage, fields: Sequence[Array]) -> Array:
    packed = np.empty(np.shape(fields[0]), _record_type(stage))
    for name, field in zip(packed.dtype.names or (), fields):
        packed[name] = field
    return packed


def _fields(packed: Array) -> dict[str, Array]:
    return {field_name(i): packed[name].copy() for i, name in enumerate(packed.dtype.names or ())}


@dataclass(frozen=True)
class _Tasks:
    """What runs on the workers. Each takes one core, as Dask runs a task on every core."""

    stage: Stage
    axes: tuple[int, ...]
    scalars: tuple[float, ...]
    shape: tuple[int, ...]

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        """Dask would look into the op, whose functions it cannot name."""
        return self.stage.op.name, self.stage.dtype, self.axes, self.scalars, self.shape

    def _run(self, stage: Stage, inputs: dict[str, Array], **block: Any) -> Array:
        scalars = dict(zip(self.stage.op.scalars, self.scalars))
        with threads.alone():
            results = dispatch.run_stage(stage, inputs, self.axes, scalars, **block)
        return results[0] if stage.program.maps else _packed(stage, results)

    def whole(self, block: Array) -> Array:
        site = Site(self.stage.op, block, self.axes, True, None, self.scalars, (), Form.ALONG)
        with threads.alone():
            results = dispatch.run(*site)
        if self.stage.program.maps:
            return results
        return _packed(self.stage, results if type(results) is tuple else [results])

    def reduce(self, block: Array, block_info: Any) -> Array:
        corner = [start for start, _ in block_info[0]["array-location"]]
        return self._run(self.stage.partial, {"x": block}, block=(self.shape, corner))

    def merge(self, parts: Array, **_: Any) -> Array:
        return self._run(self.stage.partial.finish, _fields(parts))

    def finish(self, parts: Array) -> Array:
        return self._run(self.stage.finish, _fields(parts), block=self._anywhere)

    def apply(self, block: Array, state: Array) -> Array:
        return self._run(self.stage.apply, {"x": block} | _fields(state), block=self._anywhere)

    @property
    def _anywhere(self) -> tuple[Sequence[int], Sequence[int]]:
        """For a stage that needs the whole array's size, but no index."""
        return self.shape, [0] * len(self.shape)


def _as_declared(block: Any, dtype: np.dtype[Any], expected: tuple[int, ...]) -> Array:
    """Dask does not check its blocks, and counts and flat indices come from the metadata."""
    array = arrays.plain(block, "a block of x")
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


def _field(packed: Array, field: str, dropped: tuple[int, ...]) -> Array:
    return packed[field].squeeze(dropped)[()]


def _blockwise(
    function: Callable[..., Array], dtype: np.dtype[Any], *inputs: Any, **options: Any
) -> Any:
    """With query planning on, Dask lacks most array methods, so nearly every step is this one."""
    meta = np.empty((0,) * (inputs[0].ndim - len(options.get("drop_axis", ()))), dtype)
    return da.map_blocks(function, *inputs, meta=meta, dtype=dtype, **options)


def takes(site: Site) -> bool:
    return True


def plain(value: Any, name: str, is_written: bool) -> Any:
    raise TypeError(f"{name} is a Dask array, which this call would have to compute whole")


def loss_dtype(logits: Any) -> None:
    return None


def run(site: Site) -> Any:
    """`dispatch.run`, lazily."""
    op, x, scalars = site.op, site.x, site.op.checked(site.scalars)
    if site.parameters or site.out is not None:
        raise TypeError(
            "on a Dask array, only the reductions and the softmax family work, without out"
        )
    if any(math.isnan(size) for size in x.shape):
        raise ValueError("x has chunks of unknown size; call x.compute_chunk_sizes() first")
    arrays.plain(x._meta, "x")
    binding = bind(op, site.form, x.shape, site.axis, site.option)
    stage = Stage(op.on(x.dtype.name), x.dtype.name)
    if not x.size:
        results = dispatch.run(*site._replace(x=np.empty(x.shape, x.dtype)))
        return tuple(map(da.asarray, results)) if type(results) is tuple else da.asarray(results)
    x = _blockwise(_checked, x.dtype, x)
    if any(0 in sizes for sizes in x.chunks):
        x = x.rechunk(tuple(tuple(size for size in sizes if size) for sizes in x.chunks))

    axes, maps = binding.axes, stage.program.maps
    tasks, dtype = _Tasks(stage, axes, scalars, x.shape), _record_type(stage)
    reduced = tuple(
        (1,) * len(sizes) if axis in axes else sizes for axis, sizes in enumerate(x.chunks)
    )
    if all(x.numblocks[axis] == 1 for axis in axes):
        packed = _blockwise(
            tasks.whole, dtype[0] if maps else dtype, x, chunks=x.chunks if maps else reduced
        )
    else:
        parts = _blockwise(tasks.reduce, _record_type(stage.partial), x, chunks=reduced)
        merged = da.reduction(
            parts,
            _unchanged,
            tasks.merge,
            axes,
            keepdims=True,
            dtype=parts.dtype,
            name=op.name,
            meta=parts._meta,
        )
        if maps:
            packed = _blockwise(tasks.apply, dtype[0], x, merged, chunks=x.chunks)
        else:
            packed = _blockwise(tasks.finish, dtype, merged)
    if maps:
        return packed
    dropped = () if len(binding.shapes[Role.OUTPUT]) == x.ndim else axes
    results = tuple(
        _blockwise(_field, dtype[name], packed, name, dropped, drop_axis=dropped)
        for name in dtype.names or ()
    )
    return results if len(results) > 1 else results[0]
