"""What the planner needs to know of an op, derived from its declaration.

The dictionaries here have the fields of the structs in planner/structs.pxd.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..dtypes import CODES, ITEMSIZE
from ..expr.program import Operand, Role
from ..kernel import Decisions, Kernel
from ..ops.stages import Stage, field_name
from ..schedules.space import (
    LONGEST_SHORT_ROW,
    PATTERN_NAMES,
    SIZES,
    lanes_of,
    patterns_of,
    sizes_of,
)
from ..store.settings import Settings

MOST_ARRAYS, MOST_SCALARS, NAME_BYTES = 20, 4, 32
VARIANTS = LONGEST_SHORT_ROW + 8 * (len(PATTERN_NAMES) - 1)
_DECIDED = ("rows", "vectors", "block", "tile", "prefetch", "distance", "stream", "fixed")
Fields = dict[str, Any]


def _padded(items: Iterable[Any], length: int, filler: Any = 0) -> list[Any]:
    own = list(items)
    return own + [filler] * (length - len(own))


def _mask(flags: Iterable[object]) -> int:
    return sum(1 << place for place, flag in enumerate(flags) if flag)


def _link(distance: int = 0, picks: Iterable[int] = ()) -> Fields:
    return {"distance": distance, "picks": _padded(picks, MOST_ARRAYS)}


def _name(text: str) -> bytes:
    return text.encode()[: NAME_BYTES - 1].ljust(NAME_BYTES, b"\0")


def _operand(
    operand: Operand, stand_in: float | None = None, replaces: int = 0, is_index: bool = False
) -> Fields:
    return {
        "name": _name(operand.name),
        "role": operand.role,
        "dtype": CODES[operand.dtype],
        "is_index": is_index,
        "has_stand_in": stand_in is not None,
        "stand_in": stand_in or 0,
        "replaces": replaces,
    }


class Node(NamedTuple):
    """A stage, and the one that computes its lead array, if the call does not have that."""

    stage: Stage
    feeder: Stage | None = None

    @property
    def names(self) -> list[str]:
        """Of its arrays. Its feeder's inputs come along."""
        carried = self.feeder.program.inputs if self.feeder else ()
        own = (each.name for each in self.stage.program.arrays)
        return [*own, *(f"fed {each.name}" for each in carried)]

    @property
    def links(self) -> dict[str, tuple["Node", list[int]]]:
        """The nodes that it may need, each with its picks from these arrays and a new state."""
        stage, names, links = self.stage, self.names, {}
        if stage.program.passes:
            fields = range(len(stage.partial.program.results))
            partial = self._replace(stage=stage.partial)
            written = {
                each.name: len(names) + i for i, each in zip(fields, stage.partial.program.results)
            }
            read = {field_name(i): len(names) + i for i in fields}
            links["partial"] = partial, written
            if stage.finish.program.results:
                links["finish"] = Node(stage.finish), read
            if stage.program.maps:
                links["apply"] = Node(stage.apply), read
        if self.feeder:
            fed = {
                each.name: names.index(f"fed {each.name}") for each in self.feeder.program.inputs
            }
            links["feeder"] = Node(self.feeder), fed | {"result0": 0}
        return {
            role: (node, [new[name] if name in new else names.index(name) for name in node.names])
            for role, (node, new) in links.items()
        }


class Description:
    """The stages that a call of `stage` can come to run, with the decisions of their kernels."""

    def __init__(self, stage: Stage, settings: Settings, call: str = "") -> None:
        self.stage, self.settings, self.call = stage, settings, call
        op = stage.op
        self._nodes: list[Node] = []
        if op.totals:
            terms = Stage(op.totals[0], stage.dtype)
            self._add(Node(Stage(op.totals[1], next(iter(terms.program.results)).dtype), terms))
        else:
            self._add(Node(stage))
        self._guard = self._add(Node(Stage(op.guard, "int64"))) if op.guard else 0
        self.stages = [node.stage for node in self._nodes]
        self.tuned_shapes = frozenset() if call else settings.tuned_shapes(op.name, stage.dtype)

    def __repr__(self) -> str:
        return f"{self.stage.op.name} on {self.stage.dtype}"

    def _add(self, node: Node) -> int:
        if node not in self._nodes:
            self._nodes.append(node)
            for other, _ in node.links.values():
                self._add(other)
        return self._nodes.index(node)

    def decisions(self, kernel: Kernel, streams: bool = True) -> Decisions:
        decided = self.settings.choice(kernel.task, self.call).decisions
        return decided if streams else {**decided, "stream": 0}

    def kernel(
        self, number: int, variant: int, fixed: Sequence[int] = ()
    ) -> tuple[Kernel, Decisions]:
        """Undoes the planner's `variant_of`."""
        stage = self.stages[number]
        if variant < LONGEST_SHORT_ROW:
            spread = any(each.role is Role.PARAMETER for each in stage.program.inputs)
            kernel, streams = Kernel(stage, "short_rows", length=variant + 1, spread=spread), 0
        else:
            pattern, choices = divmod(variant - LONGEST_SHORT_ROW, 8)
            kernel = Kernel(
                stage, PATTERN_NAMES[pattern + 1], SIZES[choices >> 2], 0, bool(choices & 2)
            )
            streams = choices & 1
        return kernel._replace(fixed=tuple(fixed)), self.decisions(kernel, bool(streams))

    def _operands(self) -> list[Fields]:
        op, program = self.stage.op, self.stage.program
        names = [each.name for each in program.inputs]
        operands = [
            _operand(
                each,
                op.defaults.get(each.name),
                is_index=each.name in op.arguments and bool(op.arguments[each.name].dtype),
            )
            for each in program.inputs
        ]
        for each, name in zip(
            program.results, _padded(("out", *op.updates), len(program.results), "")
        ):
            replaces = names.index(name) if name in op.updates else 0
            is_index = program.indexed and each.dtype == "int64"
            operands.append(
                _operand(each._replace(name=name or each.name), None, replaces, is_index)
            )
        if op.totals:
            operands.append(_operand(self.stages[0].program.inputs[0]._replace(role=Role.OUTPUT)))
        return _padded(operands, MOST_ARRAYS, operands[0])

    @cached_property
    def signature(self) -> Fields:
        op, program = self.stage.op, self.stage.program
        inputs, lowest = len(program.inputs), (op.arguments[name].lowest for name in op.scalars)
        empty = [op.empty or (), op.empty_if_negative or op.empty or ()]
        return {
            "name": _name(op.serves[0] if op.serves else op.name),
            "inputs": inputs,
            "results": len(program.results),
            "operands": self._operands(),
            "form": op.form,
            "scalars": len(op.scalars),
            "lowest": _padded(lowest, MOST_SCALARS),
            "across": op.across,
            "totals": bool(op.totals),
            "element_bytes": sum(
                ITEMSIZE[each.dtype] for each in program.arrays if each.role is Role.ELEMENT
            ),
            "fewest": op.fewest,
            "has_empty": program.maps or op.empty is not None,
            "empty": [_padded(each, MOST_ARRAYS) for each in empty],
            "first": _link(0, [inputs + 1, inputs, *range(inputs)] if op.totals else ()),
            # The guard reads the last input, into arrays of its own.
            "guard": _link(self._guard, [inputs - 1, MOST_ARRAYS, MOST_ARRAYS]),
        }

    @property
    def stage_fields(self) -> list[Fields]:
        return [
            self._links(number)
            | self._arrays(node)
            | self._work(node.stage)
            | self._kernels(node.stage)
            for number, node in enumerate(self._nodes)
        ]

    def _links(self, number: int) -> Fields:
        fields: Fields = dict.fromkeys(("partial", "finish", "apply", "feeder"), _link())
        for role, (other, picks) in self._nodes[number].links.items():
            fields[role] = _link(self._nodes.index(other) - number, picks)
        return fields | {"number": number}

    def _arrays(self, node: Node) -> Fields:
        program = node.stage.program
        roles = [each.role for each in program.arrays]
        scalars = (self.stage.op.scalars.index(each.name) for each in program.scalars)
        return {
            "inputs": len(program.inputs),
            "results": len(program.results),
            "arrays": len(node.names),
            "dtypes": _padded((CODES[each.dtype] for each in program.arrays), MOST_ARRAYS),
            "elements": _mask(role is Role.ELEMENT for role in roles),
            "outputs": _mask(role is Role.OUTPUT for role in roles),
            "parameters": _mask(role is Role.PARAMETER for role in roles),
            "lead": roles.index(Role.ELEMENT),
            "scalars": len(program.scalars),
            "scalar_picks": _padded(scalars, MOST_SCALARS),
            "integer_scalars": _mask(each.dtype == "int64" for each in program.scalars),
        }

    def _work(self, stage: Stage) -> Fields:
        program = stage.program
        folds = [(fold.detail[0], fold.dtype) for sweep in program.sweeps for fold in sweep.folds]
        state = stage.partial.program.results if program.passes else ()
        return {
            "sweeps": len(program.sweeps),
            "maps": program.maps,
            "indexed": program.indexed,
            "writes_twice": program.waiting is not None,
            "adds_float64": ("add", "float64") in folds,
            "cost": program.cost,
            "lanes": lanes_of(program, self.settings.cpu),
            "state_bytes": sum(ITEMSIZE[each.dtype] for each in state),
        }

    def _kernels(self, stage: Stage) -> Fields:
        patterns, number = patterns_of(stage), self.stages.index(stage)
        decided = [
            self.decisions(Kernel(stage, pattern, size))
            if pattern in patterns and size in sizes_of(stage, pattern)
            else {}
            for pattern in PATTERN_NAMES
            for size in SIZES
        ]
        short = range(LONGEST_SHORT_ROW) if "short_rows" in patterns else ()
        offered = (self.settings.offers(*self.kernel(number, variant)) for variant in short)
        return {
            "patterns": _mask(name in patterns for name in PATTERN_NAMES),
            "short_lengths": _mask([False, *offered]),
            "sized_patterns": _mask(sizes_of(stage, name)[1:] for name in PATTERN_NAMES),
            "decisions": [{name: each.get(name, 0) for name in _DECIDED} for each in decided],
            "kernels": [0] * VARIANTS,
        }
