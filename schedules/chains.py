"""A sum in registers, as a sum of short chains. One long chain would drift."""

from collections.abc import Sequence

from tvm import tirx

from ..codegen.expressions import Expr, index
from ..codegen.nest import Buffer, Nest, Stmt
from ..codegen.stages import span, substitute
from .grid import ceil_div
from .space import CHAIN


def in_chains(outer: Nest, loop: Stmt, sums: Sequence[Buffer]) -> Stmt:
    """`loop`, which adds to `sums`, with these set aside after every CHAIN turns."""
    if not sums:
        return loop
    nest, lanes = Nest(), int(sums[0].ty.shape[0])
    at = span(0, lanes)
    # In registers, these would crowd out the sums that every turn adds to.
    pairs = [(own, outer.stack_array("chains", str(own.ty.dtype), lanes)) for own in sums]

    def zeros(like: Buffer) -> Expr:
        return tirx.Broadcast(tirx.const(0, like.ty.dtype), lanes)

    with nest.when(loop.extent > CHAIN):
        for own, aside in pairs:
            nest.add(tirx.BufferStore(aside, zeros(own), [at]))
        with nest.loop("chain", ceil_div(loop.extent, CHAIN)) as chain:
            with nest.loop("step", tirx.min(loop.extent - chain * CHAIN, CHAIN)) as step:
                nest.add(substitute(loop.body, {loop.loop_var: chain * index(CHAIN) + step}))
            for own, aside in pairs:
                nest.add(tirx.BufferStore(aside, aside[at] + own[at], [at]))
                nest.add(tirx.BufferStore(own, zeros(own), [at]))
        for own, aside in pairs:
            nest.add(tirx.BufferStore(own, aside[at], [at]))
    with nest.otherwise():  # Short rows would feel even the loop over chains.
        nest.add(loop)
    return nest.body()
