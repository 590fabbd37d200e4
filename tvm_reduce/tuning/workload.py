"""Read a workload file, which `record` wrote and a person may have edited."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import json5
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..api.recording import FORMAT
from ..dtypes import ITEMSIZE
from ..ops.declare import FUNCTIONS, Form, Op, choose, op_named
from .cases import Case

Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    op: Annotated[str, Word]
    dtype: Annotated[str, Word] = "float32"
    shape: tuple[Annotated[int, Field(ge=0)], ...] = Field(max_length=32)
    strides: tuple[int, ...] | None = None
    axis: int | tuple[int, ...] | None = None
    channel_axis: int | None = None
    num_groups: int | None = None
    ord: float = Field(2, allow_inf_nan=True)
    out: bool = False
    operands: dict[str, tuple[Annotated[int, Field(ge=0)], ...] | None] = {}
    count: int = Field(1, ge=0)

    def _op(self) -> Op:
        with suppress(KeyError):
            return op_named(self.op)
        if self.op not in FUNCTIONS:
            raise ValueError(f"op {self.op!r} is unknown; the ops are {', '.join(FUNCTIONS)}")
        return choose(self.op, self.ord)

    def _axes(self, op: Op) -> tuple[Any, Form]:
        if self.op == "group_norm" and self.num_groups is None:
            raise ValueError("num_groups is missing")
        if self.num_groups is not None or self.channel_axis is not None or op.form is Form.CHANNELS:
            if self.axis is not None:
                raise ValueError(f"this call of {self.op} takes channel_axis, not axis")
            axis = 1 if self.channel_axis is None else self.channel_axis
            return axis, Form.CHANNELS if self.num_groups is None else Form.GROUPS
        last_by_default = op.family in ("softmax", "norm", "gradient") or op.form is Form.CLASSES
        return -1 if last_by_default and "axis" not in self.model_fields_set else self.axis, op.form

    def case(self) -> Case:
        op = self._op()
        if self.dtype not in ITEMSIZE:
            raise ValueError(
                f"dtype {self.dtype!r} is unknown; the dtypes are {', '.join(ITEMSIZE)}"
            )
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise ValueError("strides and shape must be equally long")
        if unknown := set(self.operands) - set(op.arrays[1:]):
            raise ValueError(f"{self.op} has no operand {min(unknown)!r}")
        return Case(
            op,
            self.dtype,
            self.shape,
            *self._axes(op),
            self.num_groups or 0,
            self.strides,
            self.out,
            tuple(self.operands.items()),
        )


class File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2] = FORMAT  # type: ignore[assignment]
    calls: list[Any] = Field(min_length=1)


def _cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    place = f"{first['loc'][0]}: " if first["loc"] else ""
    found = "" if first["type"] == "missing" else f" (found {first['input']!r:.60})"
    return f"{place}{first['msg']}{found}"


def read_workload(path: Path, to_run: bool) -> list[tuple[Case, int]]:
    """Each call and its count. If they are `to_run` here, they must fit in memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        text = path.read_text(encoding="utf-8-sig")
        calls = File.model_validate(json5.loads(text, allow_duplicate_keys=False)).calls
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {_cause(error).replace('<string>:', 'line ')}") from None
    workload = []
    for number, fields in enumerate(calls, 1):
        try:
            entry = Entry.model_validate(fields)
            case = entry.case()
            if to_run and case.tuning_bytes > memory:
                raise ValueError(
                    f"tuning {case} needs {case.tuning_bytes / 1e9:.0f} GB of memory, "
                    f"but this machine has {memory / 1e9:.0f} GB"
                )
            case.plan()
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{path}, call {number}: {_cause(error)}") from None
        if entry.count:
            workload.append((case, entry.count))
    return workload
