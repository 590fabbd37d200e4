"""The function that repeats a prepared call on any arrays of its layout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..planning.pieces import Array
from ..runtime.addresses import array_address
from ..runtime.listing import Listing
from .arrays import KINDS, NUMPY, view_of
from .prepared import Prepared

Repeat = Callable[[Any, Sequence[Any], tuple[float, ...], Any], Any]
"""Takes x, the parameters, the scalars and `out`."""


def repeat_of(prepared: Prepared, x: Any, parameters: Sequence[Any], out: Any) -> Repeat:
    if out is None:
        return _allocating(prepared, x, parameters)
    return _writing(prepared, x, parameters, out)


def _addresses(listing: Listing, prepared: Prepared, parameters: Sequence[Any]) -> list[str]:
    addresses = [prepared.kind.address.format("x")]
    names = listing.unpack("parameters", len(parameters))
    for name, given, default in zip(names, parameters, prepared.defaults):
        if default is None:
            addresses.append(KINDS[type(given)].address.format(name))
        else:
            addresses.append(listing.address_of(default))
    return addresses


def _scalars(listing: Listing, prepared: Prepared) -> list[str]:
    return listing.unpack("scalars", len(prepared.step.program.scalars))


def _allocating(prepared: Prepared, x: Any, parameters: Sequence[Any]) -> Repeat:
    listing = Listing("x", "parameters", "scalars", "out")
    results = [listing.let(f"{listing.constant(each)}()") for each in prepared.allocators]
    if plan := prepared.plan(x, parameters):
        targets = map(prepared.kind.address.format, results)
        sources = _addresses(listing, prepared, parameters)
        plan.write(listing, [*sources, *targets], _scalars(listing, prepared))
    else:
        fill = listing.constant(prepared.fill)
        listing.add(f"{fill}(x, parameters, [{', '.join(results)}], scalars)")
    unwrap = "[()]" * (prepared.kind is NUMPY and not prepared.templates[0].ndim)
    listing.add("return " + ", ".join(result + unwrap for result in results))
    return listing.function()


def _reach(array: Array) -> list[int]:
    """Where an array's bytes start and end, from its first element."""
    return [end - array_address(array) for end in byte_bounds(array)]


def _writing(prepared: Prepared, x: Any, parameters: Sequence[Any], out: Any) -> Repeat:
    view, kind, inputs = view_of(out), KINDS[type(out)], prepared.inputs(x, parameters)
    prepared.accept(view)

    def through_copy(
        x: Any, parameters: Sequence[Any], results: Sequence[Any], scalars: tuple[float, ...]
    ) -> None:
        out, *others = results
        copy = np.empty_like(view_of(out))
        prepared.fill(x, parameters, [copy, *others], scalars)
        np.copyto(view_of(out), copy)

    listing = Listing("x", "parameters", "scalars", "out")
    listing.add(f"{listing.constant(kind.before_writing)}(out, 'out')")
    others = [listing.let(f"{listing.constant(each)}()") for each in prepared.allocators[1:]]
    results = ", ".join(["out", *others])
    target = listing.let(kind.address.format("out"))
    sources = [listing.let(each) for each in _addresses(listing, prepared, parameters)]

    low, high = _reach(view)
    overlaps = [
        f"{listing.constant(low - last)} < {source} - {target} < {listing.constant(high - first)}"
        for source, (first, last) in zip(sources, map(_reach, inputs))
    ]
    alike = (inputs[0].strides, inputs[0].itemsize) == (view.strides, view.itemsize)
    if prepared.step.program.maps and alike:  # An element is read before its result is written.
        overlaps[0] += f" and {sources[0]} != {target}"
    plan = prepared.plan(x, parameters, view)
    detours = {
        " or ".join(overlaps): through_copy,
        f"{target} % {view.itemsize}" if plan else "True": prepared.fill,
    }
    for condition, detour in detours.items():
        listing.add(f"if {condition}:")
        listing.add(f"    {listing.constant(detour)}(x, parameters, [{results}], scalars)")
        listing.add(f"    return {results}")
    if plan:
        targets = [target, *map(prepared.kind.address.format, others)]
        plan.write(listing, [*sources, *targets], _scalars(listing, prepared))
        listing.add(f"return {results}")
    return listing.function()
