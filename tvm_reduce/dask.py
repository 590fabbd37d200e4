"""Dask arrays: each block becomes a partial state, and Dask's tree merges the states."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from .dtypes import numpy_dtype
from .expr.program import Role
from .masked import corrections_of, is_never_masked
from .ops.declare import Form, Op
from .ops.selection import MASKS, selects
from .ops.stages import Stage, field_name
from .ops.sums import has_too_few
from .runtime import arrays, dispatch, threads
from .runtime.arrays import Array
from .runtime.dispatch import Site
from .runtime.plans import bind, phantom, plan_of, stage_of


def _record_type(dtypes: Sequence[Any]) -> np.dtype[Any]:
    """Several arrays travel between tasks as the fields of one."""
    return np.dtype([(field_name(i), numpy_dtype(each)) for i, each in enumerate(dtypes)])


def _packed(fields: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    packed = np.empty(np.shape(fields[0]), dtype)
    with np.errstate(over="ignore"):  # A narrow `dtype` gives infinity, as in an eager call.
        for name, field in zip(dtype.names or (), fields):
            packed[name] = field
    return packed


def _fields(packed: Array) -> dict[str, Array]:
    return {name: packed[name].copy() for name in packed.dtype.names or ()}


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)


@dataclass(frozen=True)
class _Tasks:
    """What runs on the workers. Each takes one core, as Dask runs a task on every core."""

    op: Op
    dtype: str
    axes: tuple[int, ...]
    scalars: tuple[float, ...]
    shape: tuple[int, ...]

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        """Dask would look into the op, whose functions it cannot name."""
        return self.op.name, self.dtype, self.axes, self.scalars, self.shape

    @property
    def stage(self) -> Stage:
        return stage_of(self.op, self.dtype)[0]

    @property
    def result_type(self) -> np.dtype[Any]:
        return _record_type(stage_of(self.op, self.dtype)[1])

    @property
    def state_type(self) -> np.dtype[Any]:
        return _record_type([each.dtype for each in self.stage.partial.program.results])

    def _run(self, stage: Stage, inputs: dict[str, Array], **block: Any) -> list[Array]:
        scalars = dict(zip(self.op.scalars, self.scalars))
        with threads.alone():
            return dispatch.run_stage(stage, inputs, self.axes, scalars, **block)

    def whole(self, block: Array, *operands: Array) -> Array:
        site = Site(self.op, block, self.axes, True, None, self.scalars, operands, Form.ALONG)
        with threads.alone():
            results = dispatch.run(*site)
        return results if self.stage.program.maps else _packed(_as_tuple(results), self.result_type)

    def reduce(self, *blocks: Array, block_info: Any) -> Array:
        corner = [start for start, _ in block_info[0]["array-location"]]
        inputs = dict(zip(self.op.arrays, blocks))
        state = self._run(self.stage.partial, inputs, block=(self.shape, corner))
        return _packed(state, self.state_type)

    def merge(self, parts: Array, **_: Any) -> Array:
        return _packed(self._run(self.stage.partial.finish, _fields(parts)), parts.dtype)

    def finish(self, parts: Array) -> Array:
        results = self._run(self.stage.finish, _fields(parts), block=self._anywhere)
        return _packed(results, self.result_type)

    def apply(self, *blocks: Array) -> Array:
        """The last is the merged state."""
        inputs = dict(zip(self.op.arrays, blocks)) | _fields(blocks[-1])
        (result,) = self._run(self.stage.apply, inputs, block=self._anywhere)
        with np.errstate(over="ignore"):
            return result.astype(self.result_type[0], copy=False)

    @property
    def _anywhere(self) -> tuple[Sequence[int], Sequence[int]]:
        """For a stage that needs the whole array's size, but no index."""
        return self.shape, [0] * len(self.shape)


def _checked(block: Any, label: str, block_info: Any) -> Array:
    """Dask does not check its blocks, and counts and flat indices come from the metadata."""
    dtype, expected = block_info[None]["dtype"], block_info[None]["chunk-shape"]
    if isinstance(block, np.ma.MaskedArray):
        raise TypeError(
            f"a block of {label} is masked, but its meta is not; "
            "call dask.array.ma.masked_array on it, or give map_blocks a masked meta"
        )
    array = arrays.plain(block, f"a block of {label}")
    if array.shape != expected:
        raise ValueError(
            f"a block of {label} has shape {array.shape}, but {label}.chunks says {expected}; "
            f"give map_blocks the right chunks, or call {label}.compute_chunk_sizes()"
        )
    if not np.can_cast(array.dtype, dtype):
        raise TypeError(
            f"a block of {label} has dtype {array.dtype}, which {label}.dtype, {dtype}, "
            "cannot hold; give map_blocks the right dtype"
        )
    return array.astype(dtype, copy=False)


def _unchanged(block: Array, **_: Any) -> Array:
    return block


def _field(packed: Array, field: str, dropped: tuple[int, ...]) -> Array:
    return packed[field].squeeze(dropped)[()]


def _blockwise(
    function: Callable[..., Any],
    dtype: np.dtype[Any],
    *inputs: Any,
    make_meta: Callable[..., Array] = np.empty,
    **options: Any,
) -> Any:
    """With query planning on, Dask lacks most array methods, so nearly every step is this one."""
    meta = make_meta((0,) * (inputs[0].ndim - len(options.get("drop_axis", ()))), dtype)
    return da.map_blocks(function, *inputs, meta=meta, dtype=dtype, **options)


def _is_masked(array: Any) -> bool:
    return isinstance(getattr(array, "_meta", array), np.ma.MaskedArray)


def _readable(value: Any, name: str) -> Any:
    """A NumPy or Dask array of real numbers, which may be masked."""
    is_lazy = isinstance(value, da.Array)
    if is_lazy and any(math.isnan(size) for size in value.shape):
        raise ValueError(
            f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first"
        )
    sample = value._meta if is_lazy else value
    array = arrays.plain(sample.data if _is_masked(sample) else sample, name)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a tensor, which cannot be mixed with Dask arrays")
    return value if is_lazy or _is_masked(value) else array


def _chunks_of_operands(x: Array, operands: Sequence[Any]) -> Any:
    """For an x that has no chunks of its own."""
    chunks: list[Any] = ["auto"] * x.ndim
    for operand in (each for each in operands if isinstance(each, da.Array)):
        for axis in range(-operand.ndim, 0):
            if operand.shape[axis] > 1:
                chunks[axis] = operand.chunks[axis]
    return tuple(chunks) if x.size else -1


def _cut(array: Any, name: str, chunks: tuple[tuple[int, ...], ...]) -> Any:
    """In the chunks of x. An axis of size 1 stays so, and all blocks along it share its block."""
    if isinstance(array, da.Array):
        array = _blockwise(_checked, array.dtype, array, name)
    else:  # Dask copies the array, which would expand a view that is broadcast already.
        array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    last = chunks[len(chunks) - array.ndim :]
    own = tuple((1,) if size == 1 else sizes for size, sizes in zip(array.shape, last))
    if not isinstance(array, da.Array):
        return da.from_array(array, own)
    return array if array.chunks == own else array.rechunk(own)


def _without_memory(site: Site) -> Site:
    x, *operands = (
        phantom(each.shape, None, each.dtype.name) for each in (site.x, *site.parameters)
    )
    return site._replace(x=x, parameters=tuple(operands))


def _run_bare(site: Site) -> tuple[Any, ...]:
    """x is a Dask array, and nothing is masked."""
    op, shape = site.op, site.x.shape
    if not site.x.size:
        return tuple(map(da.asarray, _as_tuple(dispatch.run(*_without_memory(site)))))
    chunks = tuple(tuple(size for size in sizes if size) for sizes in site.x.chunks)
    inputs = [_cut(each, name, chunks) for each, name in zip((site.x, *site.parameters), op.arrays)]
    binding = bind(op, site.form, shape, site.axis, site.option)
    axes = binding.axes
    tasks = _Tasks(op, site.x.dtype.name, axes, op.checked(site.scalars), shape)
    dtype, maps = tasks.result_type, tasks.stage.program.maps
    reduced = tuple((1,) * len(each) if axis in axes else each for axis, each in enumerate(chunks))
    if all(len(chunks[axis]) == 1 for axis in axes):
        packed = _blockwise(
            tasks.whole, dtype[0] if maps else dtype, *inputs, chunks=chunks if maps else reduced
        )
    else:
        parts = _blockwise(tasks.reduce, tasks.state_type, *inputs, chunks=reduced)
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
            packed = _blockwise(tasks.apply, dtype[0], *inputs, merged, chunks=chunks)
        else:
            packed = _blockwise(tasks.finish, dtype, merged)
    if maps:
        return (packed,)
    dropped = () if len(binding.shapes[Role.OUTPUT]) == len(shape) else axes
    return tuple(
        _blockwise(_field, dtype[name], packed, name, dropped, drop_axis=dropped)
        for name in dtype.names or ()
    )


def _mask_of(array: Any) -> Any:
    if isinstance(array, da.Array):
        return _blockwise(_mask_of, np.dtype(bool), array)
    return np.broadcast_to(np.ma.getmask(array), np.shape(array))


def _data_of(array: Any) -> Any:
    if isinstance(array, da.Array):
        return _blockwise(_data_of, array.dtype, array) if _is_masked(array) else array
    return np.ma.getdata(array)


def _with_mask(result: Array, mask: Array) -> Any:
    return np.ma.MaskedArray(result, mask)[()]


def _run_masked(site: Site) -> tuple[Any, ...]:
    """The masks become further operands. Results are masked by the rules of `masked.py`."""
    if not selects(site.op):
        raise TypeError(f"x is masked, and {site.op.name} would lose the mask")
    given = dict(zip(site.op.arrays, (site.x, *site.parameters)))
    free = (name for name in MASKS if name not in given)
    masks = dict(zip(free, (_mask_of(each) for each in given.values() if _is_masked(each))))
    op, given = site.op.given(*masks), {name: _data_of(given[name]) for name in given} | masks
    x, *operands = (given[name] for name in op.arrays)
    results = _run_bare(site._replace(op=op, x=x, parameters=tuple(operands)))
    program = stage_of(op, x.dtype.name)[0].program
    if is_never_masked(op):
        return results

    axes = () if program.maps else bind(op, site.form, x.shape, site.axis, site.option).axes
    counting = has_too_few.given(*(given.keys() & MASKS if program.maps else given))
    flags = tuple(given[name] for name in counting.arrays[1:])
    too_few = Site(counting, _mask_of(site.x), axes, bool(site.option), parameters=flags)
    fewest = corrections_of(site, len(results))
    result_masks = (_run_bare(too_few._replace(scalars=(each,)))[0] for each in fewest)
    return tuple(
        _blockwise(_with_mask, result.dtype, result, mask, make_meta=np.ma.empty)
        for result, mask in zip(results, result_masks)
    )


def takes(site: Site) -> bool:
    return True


def plain(value: Any, name: str, is_written: bool) -> Any:
    raise TypeError(f"{name} is a Dask array, which this call would have to compute whole")


def loss_dtype(logits: Any) -> None:
    return None


def run(site: Site) -> Any:
    """`dispatch.run`, lazily."""
    op = site.op
    if site.out is not None or not all(op.arguments[name].broadcasts for name in op.arrays[1:]):
        raise TypeError(
            "on a Dask array, only the reductions and the softmax family work, without out"
        )
    x, *operands = map(_readable, (site.x, *site.parameters), op.arrays)
    site = site._replace(x=x, parameters=tuple(operands))
    plan_of(_without_memory(site))  # A bad call raises now, with the message of an eager one.
    if not isinstance(x, da.Array):
        site = site._replace(x=da.from_array(x, _chunks_of_operands(x, operands)))
    results = (_run_masked if any(map(_is_masked, (x, *operands))) else _run_bare)(site)
    return results if len(results) > 1 else results[0]
