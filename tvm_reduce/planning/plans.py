"""Plans: the launches for one op on arrays of one layout, bound to their loaded kernels."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from ..dtypes import ITEMSIZE
from ..kernel import POSITION
from ..maths.declare import OPS, Role
from ..runtime import libraries, threads
from ..runtime.addresses import ADDRESS
from ..runtime.listing import Listing
from ..runtime.settings import Settings
from .boxes import SCRATCH, Axis, Box, Start
from .cuts import CORES
from .planner import CACHE_BYTES, Launch, Planner, Step

SPARE_BYTES = 600 << 10
"""Scratch space that any call may use, on top of a share of its input."""


class Layout(NamedTuple):
    name: str
    dtype: str
    strides: tuple[int, ...]  # in elements, 0 where broadcast


class Problem(NamedTuple):
    """All that a plan depends on. It holds no data."""

    step: Step
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    arrays: tuple[Layout, ...]
    size: int  # elements per output; more than `axes` span if this is a piece of a call
    positions: tuple[int, ...]  # how far a step along each axis moves the flat index
    origin: int = 0
    may_stream: bool = False

    @property
    def bytes_touched(self) -> int:
        full = [each for each in self.step.program.arrays if each.role is Role.ELEMENT]
        return math.prod(self.shape) * sum(ITEMSIZE[each.dtype] for each in full)

    @property
    def signature(self) -> str:
        """Names the problem in tuning logs. It covers all that a compiled-in shape depends on."""
        details = repr((self.axes, [each.strides for each in self.arrays], self.may_stream, CORES))
        shape = "x".join(map(str, self.shape)) or "scalar"
        digest = hashlib.sha256(details.encode()).hexdigest()[:8]
        return f"{self.step.op} {self.step.dtype} {shape} {digest}"

    def box(self) -> Box:
        axes = tuple(
            Axis(
                size,
                i in self.axes,
                {POSITION: self.positions[i]} | {a.name: a.strides[i] for a in self.arrays},
            )
            for i, size in enumerate(self.shape)
        )
        starts = {each.name: Start(slot, 0, each.dtype) for slot, each in enumerate(self.arrays)}
        return Box(axes, {**starts, POSITION: Start(SCRATCH, self.origin, "int64")})


@dataclass
class Plan:
    problem: Problem
    settings: Settings
    launches: Sequence[Launch]
    scratch: int

    def write(self, listing: Listing, addresses: Sequence[str], scalars: Sequence[str]) -> None:
        """Add the launches, given each of the problem's arrays and each of the op's scalars."""
        scalar = dict(zip(OPS[self.problem.step.op].scalars, scalars))
        slots = [listing.let(each) for each in addresses] if self.launches[1:] else [*addresses]
        if self.scratch:
            space = listing.let(f"{listing.constant(partial(np.empty, self.scratch + 64, 'u1'))}()")
            slots.append(listing.let(f"{ADDRESS.format(space)} + 63 & -64"))
        for launch in self.launches:
            call: list[object] = [libraries.kernel(launch.kernel, launch.decisions, self.settings)]
            if launch.threads > 1:
                call = [threads.runner(self.settings), *call, launch.threads]
            function, *arguments = map(listing.constant, call)
            arguments.append(listing.address_of(np.array(launch.geometry.flat(), np.int64)))
            for slot, offset, dtype in launch.arrays:
                shift = f" + {listing.constant(offset * ITEMSIZE[dtype])}" if offset else ""
                arguments.append(slots[slot] + shift)
            arguments += [scalar[each.name] for each in launch.kernel.program.scalars]
            listing.add(f"{function}({', '.join(arguments)})")

    @cached_property
    def run(self) -> Callable[[Iterable[int], Iterable[float]], None]:
        listing = Listing("addresses", "scalars")
        addresses = listing.unpack("addresses", len(self.problem.arrays))
        scalars = listing.unpack("scalars", len(OPS[self.problem.step.op].scalars))
        self.write(listing, addresses, scalars)
        return listing.function()


def make_plan(
    problem: Problem,
    settings: Settings,
    unbounded: bool = False,
) -> Plan:
    """Raises `Indirect` if the arrays have to be taken in pieces."""
    input_bytes = math.prod(problem.shape) * ITEMSIZE[problem.arrays[0].dtype]
    signature = problem.signature
    planner = Planner(
        cpu=settings.cpu,
        decide=cache(lambda task: settings.choice(task, signature).decisions),
        offers=settings.offers,
        thread_work=settings.thread_work,
        size=problem.size,
        budget=2**62 if unbounded else SPARE_BYTES + input_bytes // 128,
        size_class="memory" if problem.bytes_touched > CACHE_BYTES else "cache",
        may_stream=problem.may_stream,
    )
    planner.plan(problem.step, problem.box())
    return Plan(problem, settings, planner.launches, planner.scratch)
