"""Mean and variance of data that arrives in batches."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..ops import moments
from ..ops.declare import Op, number
from ..ops.stages import Stage, field_name
from ..runtime.arrays import plain
from ..runtime.dispatch import run, run_stage
from ..runtime.plans import bind
from ..store.files import write_whole
from .types import Array, Axis

FORMAT = 2
_ALL_AXES = "all"
"""How None is saved. Format 1 left the axis out, which a damaged file can also do."""
_FIELDS = dict.fromkeys(moments.Spread._fields, "float64") | {"size": "int64"}
State = list[Array]


_STATE = Stage(moments.var, "float64").partial.op


def _finish(op: Op, states: list[State], correction: float = 0) -> State:
    fields = {field_name(i): np.stack(field) for i, field in enumerate(zip(*states))}
    return run_stage(Stage(op, "float64", "finish"), fields, 0, {"correction": correction}, False)


def _read_arrays(content: bytes) -> dict[str, Array]:
    """The members of an .npz file. `np.load` can stop reading before it reaches a checksum."""
    import zipfile

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    # A damaged entry can hide those after it, and zipfile ignores the count near the file's end.
    if len(members) != int.from_bytes(content[-12:-10], "little"):
        raise ValueError("its list of members is damaged")
    return {name.removesuffix(".npy"): np.load(io.BytesIO(data)) for name, data in members.items()}


class Moments:
    """A running count, mean and variance over `axis` of each batch. The state is float64."""

    def __init__(self, axis: Axis = None) -> None:
        self.axis = axis
        self._count = 0
        # Entry i is the merge of 2**i updates, or None. Merging like with like keeps the
        # rounding error of a long stream logarithmic.
        self._levels: list[State | None] = []

    @property
    def count(self) -> int:
        """How many elements each output has seen."""
        return self._count

    @property
    def _states(self) -> list[State]:
        return [state for state in self._levels if state]

    def _add(self, state: State, count: int) -> None:
        if self._levels and state[0].shape != (own := self._states[0][0].shape):
            raise ValueError(f"these moments have shape {own}, but the new ones {state[0].shape}")
        levels = [*self._levels, None]
        free = levels.index(None)
        if free:
            state = _finish(_STATE, [*self._states[:free], state])
        self._levels = [*[None] * free, state, *self._levels[free + 1 :]]
        self._count += count

    def update(self, batch: Any) -> Moments:
        """Take in one batch, and return self."""
        x = plain(batch, "batch")
        count = math.prod(
            x.shape[axis] for axis in bind(_STATE, None, x.shape, self.axis, False).axes
        )
        if count:
            state = run(_STATE, x, self.axis)
            self._add(
                [np.asarray(field, dtype) for field, dtype in zip(state, _FIELDS.values())], count
            )
        return self

    def merge(self, other: Moments) -> Moments:
        """Take in all that `other` has seen, and return self."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be a Moments, not {type(other).__name__}")
        if other.count:
            self._add(_finish(_STATE, other._states), other.count)
        return self

    def _read(self, op: Op, correction: float) -> Any:
        correction = number(correction, "correction")
        return _finish(op, self._states, correction)[0][()] if self.count else np.float64("nan")

    def mean(self) -> Any:
        return self._read(moments.mean_var, 0)

    def var(self, *, correction: float = 0) -> Any:
        return self._read(moments.var, correction)

    def std(self, *, correction: float = 0) -> Any:
        return self._read(moments.std, correction)

    def __repr__(self) -> str:
        return f"Moments(axis={self.axis}, count={self.count})"

    def __getstate__(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"format": FORMAT, "count": self.count}
        saved["axis"] = np.array(_ALL_AXES) if self.axis is None else np.array(self.axis, "int64")
        if self.count:
            saved |= zip(_FIELDS, _finish(_STATE, self._states))
        return saved

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if saved["format"] not in (1, FORMAT):
            raise ValueError(f"it has format {saved['format']}; upgrade tvm_reduce to read it")
        if saved["format"] == 1:
            saved = {"axis": np.array(_ALL_AXES), **saved}
        axis = saved["axis"].tolist()
        self.axis = None if axis == _ALL_AXES else tuple(axis) if isinstance(axis, list) else axis
        self._count = int(saved["count"])
        self._levels = (
            [[np.asarray(saved[name], dtype) for name, dtype in _FIELDS.items()]]
            if self._count
            else []
        )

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
