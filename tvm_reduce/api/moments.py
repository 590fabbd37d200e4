"""Mean and variance of data that arrives in batches."""

import io
import math
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ..expr.program import Role
from ..ops import running
from ..ops.declare import Op, number
from ..ops.running import OWN_SIZES, Running
from ..runtime.arrays import plain
from ..runtime.dispatch import run
from ..runtime.keywords import resolve
from ..runtime.plans import bind
from ..store.files import write_whole
from .types import Array, Axis

FORMAT = 3
_ALL_AXES = "all"
"""How None is saved. Format 1 left the axis out, which a damaged file can also do."""
_SHARED_FIELDS = [name for name in Running._fields if name not in OWN_SIZES]


def _read_arrays(content: bytes) -> dict[str, Array]:
    """The members of an .npz file. `np.load` can stop reading before it reaches a checksum."""
    import zipfile

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    # A damaged entry can hide those after it, and zipfile ignores the count near the file's end.
    if len(members) != int.from_bytes(content[-12:-10], "little"):
        raise ValueError("its list of members is damaged")
    return {name.removesuffix(".npy"): np.load(io.BytesIO(data)) for name, data in members.items()}


@lru_cache(maxsize=16, typed=True)
def _outputs_and_count(shape: tuple[int, ...], axis: Any) -> tuple[tuple[int, ...], int]:
    binding = bind(running.add_batch, None, shape, axis, False)
    return binding.shapes[Role.OUTPUT], math.prod(shape[each] for each in binding.axes)


def _readable(value: Any, name: str) -> Any:
    """A masked array stays one. Lazy arrays and tensors that need a gradient are refused."""
    return value if isinstance(value, np.ndarray) else plain(value, name)


class Moments:
    """A running count, mean and variance over `axis` of each batch. The state is float64."""

    def __init__(self, axis: Axis = None, *, skipna: bool = False) -> None:
        self.axis, self.skipna = axis, bool(skipna)
        self._seen = 0  # elements per output, with those that were left out
        self._is_weighted = False
        self._state: dict[str, Array] = {}

    @property
    def count(self) -> Any:
        """How many elements each output has seen, or the sum of their weights.

        It is an int until elements could be left out or were weighted, and then one per output.
        """
        if "size" not in self._state:
            return self._seen
        return self._state["size"].astype("float64" if self._is_weighted else "int64")[()]

    def _state_for(self, shape: tuple[int, ...], own_sizes: bool) -> dict[str, Array]:
        """With all the arrays that an update needs. It becomes `_state` once that has worked."""
        state = self._state or {name: np.zeros(shape) for name in _SHARED_FIELDS}
        if (own := state["m2"].shape) != shape:
            raise ValueError(f"these moments have shape {own}, but the new ones {shape}")
        if own_sizes and "size" not in state:
            sizes = (np.full(shape, float(self._seen)), np.zeros(shape))
            return state | dict(zip(OWN_SIZES, sizes))
        return state

    def _add(self, op: Op, x: Any, axis: Axis, state: dict[str, Array], **arrays: Any) -> None:
        op, arrays = op.given(*OWN_SIZES) if "size" in state else op, arrays | state
        operands = tuple([arrays[name] for name in op.arrays[1:]])
        run(op, x, axis, False, None, (self._seen,), operands)
        self._state = state

    def update(self, batch: Any, *, where: Any = None, weights: Any = None) -> Moments:
        """Take in one batch, and return self."""
        op = running.add_present if self.skipna else running.add_batch
        x, arrays = _readable(batch, "batch"), {}
        if where is not None or weights is not None:
            where = None if where is None else _readable(where, "where")
            weights = None if weights is None else _readable(weights, "weights")
            op, x, given, _ = resolve(op, x, None, None, where, weights)
            arrays = dict(zip(op.arrays[-len(given) :], given))
        shape, count = _outputs_and_count(x.shape, self.axis)
        if count:
            own_sizes = self.skipna or bool(arrays) or hasattr(x, "mask")
            self._add(op, x, self.axis, self._state_for(shape, own_sizes), **arrays)
            self._seen += count
            self._is_weighted |= weights is not None
        return self

    def _as_operands(self) -> tuple[Array, dict[str, Array]]:
        """x and the other arrays by which an op reads the state."""
        pivot = self._state["pivot"]
        state = {"size": np.broadcast_to(float(self._seen), pivot.shape)} | self._state
        return pivot, {f"own_{name}": state[name] for name in ("size", "unit", "offset", "m2")}

    def merge(self, other: Moments) -> Moments:
        """Take in all that `other` has seen, and return self."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be a Moments, not {type(other).__name__}")
        if other._seen:
            pivot, arrays = other._as_operands()
            state = self._state_for(pivot.shape, "size" in other._state)
            self._add(running.add_state, pivot, (), state, **arrays)
            self._seen += other._seen
            self._is_weighted |= other._is_weighted
        return self

    def _read(self, which: int, correction: float) -> Any:
        scalars = (number(correction, "correction"), which)
        if not self._seen:
            return np.float64("nan")
        pivot, arrays = self._as_operands()
        return run(running.read_state, pivot, (), False, None, scalars, tuple(arrays.values()))

    def mean(self) -> Any:
        return self._read(0, 0)

    def var(self, *, correction: float = 0) -> Any:
        return self._read(1, correction)

    def std(self, *, correction: float = 0) -> Any:
        return self._read(2, correction)

    def __repr__(self) -> str:
        return f"Moments(axis={self.axis}{', skipna=True' * self.skipna}, count={self.count})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "count": self._seen,
            "axis": np.array(_ALL_AXES) if self.axis is None else np.array(self.axis, "int64"),
            "skipna": self.skipna,
            "weighted": self._is_weighted,
            "own_sizes": "size" in self._state,
            **self._state,
        }

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if saved["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"it has format {saved['format']}; upgrade tvm_reduce to read it")
        if saved["format"] == 1:
            saved = {"axis": np.array(_ALL_AXES), **saved}
        if saved["format"] < 3:
            saved = {**saved, **dict.fromkeys(("skipna", "weighted", "own_sizes"), False)}
            saved["m2_rest"] = np.zeros_like(saved.get("m2", 0))
        axis = saved["axis"].tolist()
        self.axis = None if axis == _ALL_AXES else tuple(axis) if isinstance(axis, list) else axis
        self.skipna, self._is_weighted = bool(saved["skipna"]), bool(saved["weighted"])
        self._seen = int(saved["count"])
        names = Running._fields if saved["own_sizes"] else _SHARED_FIELDS
        # Copied, since updates write to them and `copy.copy` passes them on as they are.
        self._state = {
            name: np.array(saved[name], "float64", order="C") for name in names if self._seen
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to `path`, in NumPy's .npz format. A crash leaves the old file whole."""
        content = io.BytesIO()
        np.savez(content, **self.__getstate__())
        write_whole(Path(path), content.getvalue())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Moments:
        """Restore what `save` wrote."""
        restored, content = cls(), Path(path).read_bytes()
        try:
            restored.__setstate__(_read_arrays(content))
        except Exception as error:  # Damage makes zipfile and NumPy raise errors of many kinds.
            raise ValueError(f"{path} does not hold saved Moments: {error}") from None
        return restored
