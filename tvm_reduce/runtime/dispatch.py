"""`run`, and the calls that it leaves to Python: to convert their arrays, or to hand them on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..ops.declare import Form, Op
from ..ops.stages import Stage
from . import compiled, loading  # noqa: F401  (the second gives the first its kernels)
from .adapters import adapter_for
from .arrays import Array, plain
from .keywords import resolve

__all__ = ["Site", "observed", "run", "run_converted", "run_keywords", "run_stage"]


class Site(NamedTuple):
    """The arguments of `run`."""

    op: Op
    x: Any
    axis: Any = None
    option: Any = False
    out: Any = None
    scalars: tuple[Any, ...] = ()
    parameters: tuple[Any, ...] = ()
    form: Form | None = None


_observers: list[Callable[[Site], None]] = []


@contextmanager
def observed(observer: Callable[[Site], None]) -> Iterator[None]:
    """Show `observer` each call, from any thread, before anything is built or written."""
    _observers.append(observer)
    compiled.divert(True)
    try:
        yield
    finally:
        _observers.remove(observer)
        compiled.divert(bool(_observers))


def run_converted(site: Site) -> Any:
    op, out = site.op, site.out
    parameters = (
        None if each is None else plain(each, name, name in op.updates)
        for each, name in zip(site.parameters, op.arrays[1:])
    )
    site = site._replace(
        x=plain(site.x, "x"),
        parameters=tuple(parameters),
        out=None if out is None else plain(out, "out", is_written=True),
    )
    for observer in tuple(_observers):
        observer(site)
    result = compiled.run_plain(site)
    return out if out is not None and result is site.out else result


def _run_unusual(*arguments: Any) -> Any:
    site = Site(*arguments)
    for each in (site.x, *site.parameters) if site.op.words else (site.x,):
        adapter = adapter_for(each)
        if adapter is not None and adapter.takes(site):
            return adapter.run(site)
    return run_converted(site)


def _run_variant(
    op: Op,
    x: Any,
    axis: Any,
    option: Any,
    out: Any,
    scalars: tuple[Any, ...],
    dtype: Any,
    where: Any,
    weights: Any = None,
    initial: Any = None,
    temperature: Any = 1,
) -> Any:
    op, x, arrays, more = resolve(op, x, out, dtype, where, weights, initial, temperature)
    return run(op, x, axis, option, out, scalars + more, arrays)


def run(*arguments: Any, **named: Any) -> Any:
    """Takes the fields of a `Site`. Only torch.compile sees this body, and the next."""
    return _run_unusual(*arguments, **named)


def run_keywords(*arguments: Any, **named: Any) -> Any:
    return _run_variant(*arguments, **named)


compiled.connect(_run_unusual, _run_variant)
compiled.redirect(run, compiled.run)
compiled.redirect(run_keywords, compiled.run_keywords)


def run_stage(
    stage: Stage,
    arrays: Mapping[str, Any],
    axes: Any,
    scalars: Mapping[str, float],
    keepdims: bool = True,
    block: tuple[Sequence[int], Sequence[int]] | None = None,
) -> list[Array]:
    """For states that are kept outside a call: by `Moments`, and between Dask's blocks.

    If x is part of a larger array, `block` has the shape of that and where in it x starts.
    """
    inputs = [arrays[each.name] for each in stage.program.inputs]
    numbers = tuple(scalars[name] for name in stage.op.scalars)
    results = compiled.run_stage(stage, inputs, axes, keepdims, numbers, block)
    return [np.asarray(each) for each in (results if type(results) is tuple else [results])]
