"""How the planner sees an op from outside: its arrays, their roles and its empty results.

The dictionaries here have the fields of the structs in planner/structs.pxd.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ..dtypes import CODES, ITEMSIZE
from ..expr.program import Operand, Role
from ..ops.extremes import INITIAL
from ..ops.stages import Stage

MOST_ARRAYS, MOST_SCALARS, NAME_BYTES = 30, 4, 32
GUARD = 1
"""The guard's number among a routine's stages."""
Fields = dict[str, Any]


def padded(items: Iterable[Any], length: int, filler: Any = 0) -> list[Any]:
    own = list(items)
    return own + [filler] * (length - len(own))


def mask(flags: Iterable[object]) -> int:
    return sum(1 << place for place, flag in enumerate(flags) if flag)


def link(distance: int = 0, picks: Iterable[int] = ()) -> Fields:
    return {"distance": distance, "picks": padded(picks, MOST_ARRAYS)}


def c_text(text: str, size: int = NAME_BYTES) -> bytes:
    return text.encode()[: size - 1].ljust(size, b"\0")


def terms_of(stage: Stage) -> tuple[Stage, Operand]:
    """For an op with `totals`: the stage that computes the terms, and their array."""
    assert stage.op.totals
    terms = Stage(stage.op.totals[0], stage.dtype)
    return terms, next(iter(terms.program.results))


def _operand(operand: Operand, stand_in: float | None = None, **facts: int) -> Fields:
    return {
        "name": c_text(operand.name),
        "role": operand.role,
        "dtype": CODES[operand.dtype],
        "has_stand_in": stand_in is not None,
        "stand_in": stand_in or 0,
        **dict.fromkeys(("is_index", "broadcasts", "replaces"), 0),
        **facts,
    }


def _operands(stage: Stage) -> Iterator[Fields]:
    op, program = stage.op, stage.program
    for each in program.inputs:
        is_index = each.name in op.arguments and op.arguments[each.name].dtype == "int64"
        broadcasts = each.name in stage.broadcasting
        yield _operand(each, op.defaults.get(each.name), is_index=is_index, broadcasts=broadcasts)
    updated = op.updated if stage.part == "whole" else []
    new = ["out", *["a later result"] * MOST_ARRAYS][: len(program.results) - len(updated)]
    for each, name in zip(program.results, new + updated):
        replaces = op.arrays.index(name) if name in updated else 0
        is_index = program.indexed and each.dtype == "int64"
        yield _operand(each._replace(name=name), replaces=replaces, is_index=is_index)
    if op.totals:
        yield _operand(terms_of(stage)[1])


def signature_of(stage: Stage) -> Fields:
    op, program, operands = stage.op, stage.program, list(_operands(stage))
    inputs, scalars = len(program.inputs), [op.arguments[name] for name in op.scalars]
    empty = [op.empty or (), op.empty_if_negative or op.empty or ()]
    has_initial = tuple(op.scalars) == INITIAL
    full_size = (each for each in program.arrays if each.role is Role.ELEMENT)
    return {
        "name": c_text(op.serves[0] if op.serves else op.name),
        "inputs": inputs,
        "results": len(program.results),
        "operands": padded(operands, MOST_ARRAYS, operands[0]),
        "form": op.form,
        "scalars": len(scalars),
        "integer_scalars": mask(each.dtype == "int64" for each in scalars),
        "lowest": padded((each.lowest for each in scalars), MOST_SCALARS),
        "across": op.across,
        "totals": bool(op.totals),
        "element_bytes": sum(ITEMSIZE[each.dtype] for each in full_size),
        "fewest": op.fewest,
        "has_empty": program.maps or op.empty is not None or has_initial,
        "has_initial": has_initial,
        "empty": [padded(each, MOST_ARRAYS) for each in empty],
        "first": link(0, [inputs + 1, inputs, *range(inputs)] if op.totals else ()),
        # The guard reads the last input, into arrays of its own.
        "guard": link(GUARD if op.guard else 0, [inputs - 1, MOST_ARRAYS, MOST_ARRAYS]),
    }
