"""What a loop over one dense array hides: new shapes, views, and a fresh process."""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import scipy.special

from .cases import ALL_OPS, PER_CHANNEL, Case, inputs
from .libraries import array_formula, our_function
from .timing import error_of, sample_of, seconds_per_call

Row = tuple[str, str]
SHAPES = 2000
VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "`x[:, ::2]`": lambda x: x.repeat(2, 1)[:, ::2],
    "`image[..., 0]`": lambda x: x[..., None].repeat(3, 2)[..., 0],
    "`table[:, 3]`": lambda x: x.reshape(-1, 1).repeat(8, 1)[:, 3].reshape(x.shape),
    "`x[:, ::-1]`": lambda x: x[:, ::-1].copy()[:, ::-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
}
"""Each gives the same values in another layout. A table's column is reduced whole if it can be."""
VIEW_SHAPES = ((37, 56), (300, 424), (2100, 3000))


def _case(op: str, shape: tuple[int, ...]) -> Case:
    return Case(op, shape, 1 if op in PER_CHANNEL else -1)


def _calls(case: Case, arrays: list[np.ndarray]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Ours, and NumPy's."""
    formula = array_formula(case, np, scipy.special)
    return partial(our_function(case), *arrays), partial(formula, *arrays)


def _spread(ratios: dict[str, float], worst: Callable[..., str]) -> str:
    name = worst(ratios, key=ratios.get)
    return f"{geometric_mean(ratios.values()):.2f}x; worst {ratios[name]:.2f}x, {name}"


def _seconds_each(calls: list[Callable[[], Any]]) -> list[float]:
    return [timeit.timeit(call, number=1) for call in calls]


def new_shapes() -> Iterator[Row]:
    """Each shape is timed at its first call, and again after all the others."""
    rng, over_repeated, over_numpy = np.random.default_rng(0), {}, {}
    every = [(rows, 8 * groups) for rows in range(2, 202) for groups in range(2, 32)]
    for op in ALL_OPS:
        space, *parameters = inputs(_case(op, max(every)))
        pairs = []
        for rows, length in rng.permutation(every)[: 2 * SHAPES].tolist():
            x = space.ravel()[: rows * length].reshape(rows, length)
            own = [p[:rows] % length if op == "cross_entropy" else p[:length] for p in parameters]
            pairs.append(_calls(_case(op, x.shape), [x, *own]))
        _seconds_each([ours for ours, _ in pairs[SHAPES:]])  # Other shapes load the kernels.
        ours, numpy = map(list, zip(*pairs[:SHAPES]))
        first, again, theirs = (median(_seconds_each(each)) for each in (ours, ours, numpy))
        over_repeated[op], over_numpy[op] = first / again, theirs / first
    yield "a shape not seen before: time over a repeated one", _spread(over_repeated, max)
    yield "a shape not seen before: speed-up over NumPy", _spread(over_numpy, min)


def _speed_up(case: Case, arrays: list[np.ndarray]) -> float:
    calls = _calls(case, arrays)
    if error_of(*(sample_of(call()) for call in calls)) > 1e-3:
        raise SystemExit(f"wrong result: {case}")
    rounds = [[seconds_per_call(call, 0.005) for call in calls] for _ in range(3)]
    return median(theirs / ours for ours, theirs in rounds)


def views() -> Iterator[Row]:
    for name, view in VIEWS.items():
        ratios = {}
        for case in (_case(op, shape) for op in ALL_OPS for shape in VIEW_SHAPES):
            x, *parameters = inputs(case)
            x = view(x)
            if "table" in name and not parameters and case.op not in PER_CHANNEL:
                x, case = x.reshape(-1, copy=False), replace(case, shape=(x.size,))
            ratios[f"{case.op} of {x.size:,}"] = _speed_up(case, [x, *parameters])
        yield f"{name}: speed-up over NumPy", _spread(ratios, min)


_SCRIPT = """
import numpy as np
import {0} as library
x = np.random.default_rng(0).random((200, 300), "float32")
print(library.mean(x), library.std(x, 0)[0], library.max(x, 1)[0])
print(library.argmin(x), library.sum(x))
"""


def process_seconds(*scripts: str, python: str = sys.executable, **options: Any) -> list[float]:
    """The median wall time of each script in a new process, taken in turns."""

    def seconds(script: str) -> float:
        start = time.perf_counter()
        subprocess.run([python, "-c", script], check=True, capture_output=True, **options)
        return time.perf_counter() - start

    rounds = [[seconds(script) for script in scripts] for _ in range(12)]
    return [median(own) for own in zip(*rounds[1:])]


def short_script() -> Iterator[Row]:
    ours, numpy = process_seconds(*map(_SCRIPT.format, ("tvm_reduce", "numpy")))
    yield "a script of five small calls, PyTorch installed", f"{ours:.3f} s; NumPy {numpy:.3f} s"


PROGRAMS = (short_script, new_shapes, views)
