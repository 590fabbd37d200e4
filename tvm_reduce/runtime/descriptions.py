"""The stages of a routine, and their kernels, derived from the op's declaration.

The dictionaries here have the fields of the structs in planner/structs.pxd.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

from ..dtypes import CODES, ITEMSIZE
from ..expr.program import Role
from ..kernel import Decisions, Kernel, planner_task
from ..ops.stages import Stage, field_name
from ..schedules.space import (
    BATCHES,
    LONGEST_SHORT_ROW,
    PATTERN_NAMES,
    SIZES,
    capacity_of,
    is_pipelined,
    lanes_of,
    medium_vectors_of,
    patterns_of,
    short_lengths_of,
    sizes_of,
)
from ..store.settings import Settings
from .signatures import (
    GUARD,
    MOST_ARRAYS,
    MOST_SCALARS,
    Fields,
    link,
    mask,
    padded,
    signature_of,
    stages_of_total,
)

SHORT_VARIANTS = 2 * LONGEST_SHORT_ROW
VARIANTS = SHORT_VARIANTS + 8 * (len(PATTERN_NAMES) - 1)
_DECIDED = ("rows", "vectors", "block", "tile", "prefetch", "distance", "stream", "fixed")


def _for_planner(stage: Stage, decisions: Decisions) -> Fields:
    fields = {name: decisions.get(name, 0) for name in _DECIDED}
    batches = BATCHES if is_pipelined(stage, decisions) else 1
    return fields | {"tile": fields["tile"] * batches}


class Node(NamedTuple):
    """A stage, and the one that computes its lead array, if the call does not have that."""

    stage: Stage
    feeder: Stage | None = None

    @property
    def names(self) -> list[str]:
        """Of its arrays. Its feeder's inputs come along."""
        carried = self.feeder.program.inputs if self.feeder else ()
        own = (each.name for each in (*self.stage.program.inputs, *self.stage.results))
        return [*own, *(f"fed {each.name}" for each in carried)]

    @property
    def links(self) -> dict[str, tuple[Node, list[int]]]:
        """The nodes that it may need, each with its picks from these arrays and a new state."""
        stage, names = self.stage, self.names
        links: dict[str, tuple[Node, dict[str, int]]] = {}
        if stage.op.rider:
            alone, rider = (Stage(each, stage.dtype) for each in stage.op.rider)
            ridden = {
                each.name: names.index(f"ridden {each.name}") for each in rider.program.results
            }
            links = {"alone": (Node(alone), {}), "rider": (Node(rider), ridden)}
        elif stage.program.passes:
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
            links["feeder"] = (
                Node(self.feeder),
                fed | {each.name: i for i, each in enumerate(self.feeder.program.results)},
            )
        return {
            role: (node, [new[name] if name in new else names.index(name) for name in node.names])
            for role, (node, new) in links.items()
        }


class Prebuilt(NamedTuple):
    """A routine in an exported library."""

    entry: int
    address: int
    comes_first: bool  # or only where a kernel of the user's own cannot be built


class Description:
    """The stages that a call of `stage` can come to run, with the decisions of their kernels."""

    def __init__(
        self, stage: Stage, settings: Settings, call: str = "", prebuilt: Prebuilt | None = None
    ) -> None:
        self.stage, self.settings, self.call, self.prebuilt = stage, settings, call, prebuilt
        self.signature = signature_of(stage)

    @cached_property
    def _nodes(self) -> list[Node]:
        nodes, op = [Node(self.stage)], self.stage.op
        if op.totals:
            nodes = [Node(*stages_of_total(self.stage)[::-1])]
        if op.guard:
            nodes.insert(GUARD, Node(Stage(op.guard, "int64")))
        for node in nodes:  # It also visits those that it adds.
            nodes += dict.fromkeys(other for other, _ in node.links.values() if other not in nodes)
        return nodes

    @cached_property
    def stages(self) -> list[Stage]:
        return [node.stage for node in self._nodes]

    def decisions(self, kernel: Kernel, streams: bool = True) -> Decisions:
        decided = self.settings.choice(kernel.task, self.call).decisions
        # Only an `out` is streamed, and only a public function has one.
        return (
            decided
            if streams and self.stage.op.serves and self.stage.part == "whole"
            else {**decided, "stream": 0}
        )

    def kernel(
        self, number: int, variant: int, fixed: Sequence[int] = ()
    ) -> tuple[Kernel, Decisions]:
        """Undoes the planner's `variant_of`."""
        stage = self.stages[number]
        if variant < SHORT_VARIANTS:
            spread, shorter = divmod(variant, LONGEST_SHORT_ROW)
            kernel, streams = (
                Kernel(stage, "short_rows", length=shorter + 1, spread=bool(spread)),
                0,
            )
        else:
            pattern, choices = divmod(variant - SHORT_VARIANTS, 8)
            kernel = Kernel(
                stage, PATTERN_NAMES[pattern + 1], SIZES[choices >> 2], 0, bool(choices & 2)
            )
            streams = choices & 1
        return kernel._replace(fixed=tuple(fixed)), self.decisions(kernel, bool(streams))

    def variants(self, stage: Stage) -> Iterator[int]:
        """All that the planner's `variant_of` can give."""
        if stage.op.rider:  # Its two ops run instead.
            return
        spreads = range(1 + any(each.role is Role.PARAMETER for each in stage.program.inputs))
        for pattern in patterns_of(stage):
            if pattern == "short_rows":
                # Only parameters that broadcast may differ between short rows.
                own = spreads if stage.broadcasting else spreads[-1:]
                for spread, length in product(own, short_lengths_of(stage)):
                    yield LONGEST_SHORT_ROW * spread + length - 1
                continue
            first = SHORT_VARIANTS + 8 * (PATTERN_NAMES.index(pattern) - 1)
            for size, name in enumerate(sizes_of(stage, pattern)):
                streams = (
                    stage.program.maps and self.decisions(Kernel(stage, pattern, name))["stream"]
                )
                for spread, stream in product(spreads, range(1 + bool(streams))):
                    yield first + 4 * size + 2 * spread + stream

    @property
    def stage_fields(self) -> list[Fields]:
        decided = self.settings.choice(planner_task(self.stage.family), self.call).decisions
        return [
            {"limits": self.settings.limits.moved_by(decided)}
            | self._links(number)
            | self._arrays(node)
            | self._work(node.stage)
            | self._kernels(node.stage)
            for number, node in enumerate(self._nodes)
        ]

    def _links(self, number: int) -> Fields:
        fields: Fields = dict.fromkeys(
            ("partial", "finish", "apply", "feeder", "alone", "rider"), link()
        )
        for role, (other, picks) in self._nodes[number].links.items():
            fields[role] = link(self._nodes.index(other) - number, picks)
        return fields | {"number": number}

    def _arrays(self, node: Node) -> Fields:
        program = node.stage.program
        roles = [each.role for each in program.arrays]
        scalars = (self.stage.op.scalars.index(each.name) for each in program.scalars)
        return {
            "inputs": len(program.inputs),
            "results": len(program.results),
            "arrays": len(node.names),
            "dtypes": padded((CODES[each.dtype] for each in program.arrays), MOST_ARRAYS),
            "elements": mask(role is Role.ELEMENT for role in roles),
            "outputs": mask(role is Role.OUTPUT for role in roles),
            "parameters": mask(role is Role.PARAMETER for role in roles),
            "broadcasts": mask(each.name in node.stage.broadcasting for each in program.inputs),
            "lead": roles.index(Role.ELEMENT),
            "scalars": len(program.scalars),
            "scalar_picks": padded(scalars, MOST_SCALARS),
            "integer_scalars": mask(each.dtype == "int64" for each in program.scalars),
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
            "capacity": capacity_of(stage),
            "state_bytes": sum(ITEMSIZE[each.dtype] for each in state),
        }

    def _kernels(self, stage: Stage) -> Fields:
        patterns = patterns_of(stage)
        decided = [
            self.decisions(Kernel(stage, pattern, size))
            if pattern in patterns and size in sizes_of(stage, pattern)
            else {}
            for pattern in PATTERN_NAMES
            for size in SIZES
        ]
        medium = decided[len(SIZES) * PATTERN_NAMES.index("medium_rows")]
        return {
            "medium_vectors": medium_vectors_of(stage, medium, self.settings.cpu) if medium else 0,
            "patterns": mask(name in patterns for name in PATTERN_NAMES),
            "short_lengths": sum(1 << length for length in short_lengths_of(stage)),
            "sized_patterns": mask(sizes_of(stage, name)[1:] for name in PATTERN_NAMES),
            "decisions": [_for_planner(stage, each) for each in decided],
            "kernels": [0] * VARIANTS,
        }
