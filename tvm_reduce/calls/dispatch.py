"""The way from a public function to its kernels. After the first call it is one lookup."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..runtime import settings
from .arrays import (
    KINDS,
    UNUSUAL,
    Layout,
    destination,
    dtype_of,
    is_lazy,
    is_recorded,
    is_tensor,
    plain,
)
from .forms import Form
from .prepared import Prepared, step_for
from .repeats import Repeat, repeat_of

MOST_CALLS = 4096
_calls: dict[Layout, Repeat] = {}
settings.on_change.append(_calls.clear)
_ndarray = np.ndarray


class Site(NamedTuple):
    """A call whose layout is new."""

    prepared: Prepared
    form: Form
    x: Any
    parameters: Sequence[Any]
    out: Any


Observer = Callable[[Site], Callable[[], None]]
_observers: list[Observer] = []


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Show `observer` each layout before anything runs. What it returns runs at every such call."""
    _observers.append(observer)
    _calls.clear()
    try:
        yield
    finally:
        _observers.remove(observer)
        _calls.clear()


def _prepare(site: Site) -> Repeat:
    listeners = [observe(site) for observe in _observers]
    prepared, _, x, parameters, out = site
    call = repeat_of(prepared, x, parameters, out)

    def announced(*arguments: Any) -> Any:
        for listener in listeners:
            listener()
        return call(*arguments)

    return announced if listeners else call


def _layout(array: Any) -> Layout:
    kind = KINDS.get(type(array))
    return kind.layout(array) if kind else (None,) if array is None else UNUSUAL


def layouts_of(*arrays: Any) -> Layout:
    """Empty if any is unusual."""
    found: Layout = ()
    for each in arrays:
        if (layout := _layout(each)) is UNUSUAL:
            return ()
        found += layout
    return found


def _key(op: str, form: Form, *arrays: Any) -> Layout:
    """What `run` looks up. Empty if the call cannot be kept."""
    try:
        hash(form)
    except TypeError:
        return ()
    layouts = layouts_of(*arrays)
    return layouts and (op, form, *layouts)


def _remembered(key: Layout, call: Repeat) -> Repeat:
    if len(_calls) >= MOST_CALLS:
        _calls.clear()
    if key:
        _calls[key] = call
    return call


def run(
    op: str,
    form: Form,
    x: Any,
    scalars: tuple[float, ...] = (),
    out: Any = None,
    parameters: Sequence[Any] = (),
) -> Any:
    if type(x) is _ndarray:
        key: Layout = (op, form, x.dtype, x.shape, x.strides)
    elif (kind := KINDS.get(type(x))) and not kind.is_watched():
        key = (op, form) + kind.layout(x)  # noqa: RUF005  (twice as fast)
    else:
        return _unusual(op, form, x, scalars, out, parameters)
    if parameters:
        for each in parameters:
            key += kind.layout(each) if (kind := KINDS.get(type(each))) else _layout(each)
    if out is not None:
        key += _layout(out)
    try:
        call = _calls.get(key)
    except TypeError:  # An axis that cannot be hashed gets its error below.
        call = None
    if call is None:
        return _unusual(op, form, x, scalars, out, parameters)
    return call(x, parameters, scalars, out)


def _unusual(
    op: str, form: Form, x: Any, scalars: tuple[float, ...], out: Any, parameters: Sequence[Any]
) -> Any:
    """A new layout, or arrays that have to be converted or handed on."""
    if out is None and is_tensor(x) and any(map(is_recorded, (x, *parameters))):
        from ..integrations import autograd, eager
        from .tensors import is_watched

        key = () if is_watched() else _key(op, form, x, *parameters)
        if key and (call := eager.repeat_of(op, form, x, parameters)):
            return _remembered(key, call)(x, parameters, scalars, None)
        return autograd.run(op, form, x, scalars, parameters)
    if is_tensor(x) and (compiler := sys.modules["torch"].compiler).is_compiling():
        return compiler.disable(run)(op, form, x, scalars, out, parameters)  # It has an `out`.
    if is_lazy(x):
        from ..integrations import dask

        return dask.run(op, form, x, scalars, out, parameters)
    x = plain(x, "x")
    names = [each.name for each in step_for(op, dtype_of(x)).program.inputs[1:]]
    parameters = [
        None if each is None else plain(each, name) for each, name in zip(parameters, names)
    ]
    target = None if out is None else destination(out, "out")
    key = _key(op, form, x, *parameters, *[target] * (out is not None))
    call = _calls.get(key) or _remembered(
        key, _prepare(Site(Prepared(op, form, x, parameters), form, x, parameters, target))
    )
    result = call(x, parameters, scalars, target)
    return out if out is not None and result is target else result


def repeater() -> Callable[..., Any]:
    """A `run` without `out` or lookup, for a caller that always gives an op the same layouts."""
    known: dict[str, Repeat | None] = {}

    def again(op: str, form: Form, x: Any, scalars: tuple[float, ...], parameters: Any) -> Any:
        if (call := known.get(op)) and not _observers:
            return call(x, parameters, scalars, None)
        results = run(op, form, x, scalars, None, parameters)
        known[op] = None if _observers else _calls.get(_key(op, form, x, *parameters))
        return results

    return again
