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


def stages_of_total(stage: Stage) -> tuple[Stage, Stage]:
    """For an op with `totals`: the stage that computes the terms, and the one that adds them up."""
    assert stage.op.totals
    of_terms, of_total = stage.op.totals
    terms = Stage(of_terms.given(*stage.op.words), stage.dtype)
    first, *others = terms.program.results
    return terms, Stage(of_total.given(*of_total.optional[: len(others)]), first.dtype)


def _terms_of(stage: Stage) -> list[Operand]:
    return list(stages_of_total(stage)[0].program.results) if stage.op.totals else []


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
    new = ["out", *["a later result"] * MOST_ARRAYS][: len(stage.results) - len(updated)]
    for each, name in zip(stage.results, new + updated):
        replaces = op.arrays.index(name) if name in updated else 0
        is_index = program.indexed and each.dtype == "int64"
        yield _operand(each._replace(name=name), replaces=replaces, is_index=is_index)
    yield from map(_operand, _terms_of(stage))


def signature_of(stage: Stage) -> Fields:
    op, program, operands = stage.op, stage.program, list(_operands(stage))
    inputs, scalars = len(program.inputs), [op.arguments[name] for name in op.scalars]
    empty = [op.empty or (), op.empty_if_negative or op.empty or ()]
    terms = range(inputs + 1, inputs + 1 + len(_terms_of(stage)))
    has_initial = tuple(op.scalars) == INITIAL
    full_size = (each for each in program.arrays if each.role is Role.ELEMENT)
    return {
        "name": c_text(op.serves[0] if op.serves else op.name),
        "inputs": inputs,
        "results": len(stage.results),
        "operands": padded(operands, MOST_ARRAYS, operands[0]),
        "form": op.form,
        "scalars": len(scalars),
        "integer_scalars": mask(each.dtype == "int64" for each in scalars),
        "lowest": padded((each.lowest for each in scalars), MOST_SCALARS),
        "across": op.across,
        "totals": len(terms),
        "element_bytes": sum(ITEMSIZE[each.dtype] for each in full_size),
        "fewest": op.fewest,
        "has_empty": program.maps or op.empty is not None or has_initial,
        "has_initial": has_initial,
        "empty": [padded(each, MOST_ARRAYS) for each in empty],
        "first": link(0, [*terms, inputs, *range(inputs)] if op.totals else ()),
        # The guard reads the input after x, into arrays of its own.
        "guard": link(GUARD if op.guard else 0, [1, MOST_ARRAYS, MOST_ARRAYS]),
    }
