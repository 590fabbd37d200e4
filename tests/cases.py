"""Draws one call from one integer seed.

Seeds below QUICK_SEEDS draw from fewer dtypes and sizes, since each new kernel takes time to build.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from expectation import FLOATS, INTEGERS, result_dtype
from table import TABLE
from values import kinds_for
from views import View, random_view

QUICK_SEEDS = 10_000
CORES = (1, 2, 3, 4, 6, 7, 8, 16, 24, 64, 96, 255, 256)
THOROUGH = (
    "var",
    "nansum",
    "argmax",
    "softmax",
    "layer_norm",
    "cross_entropy",
    "batch_norm training",
)
"""One entry for each way of planning. These get more of the quick seeds, and more dtypes."""
QUICK_INTEGERS = {"nansum": "int64", "argmax": "uint8"}
WITH_BACKWARD_KERNELS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "cross_entropy",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "batch_norm training",
)
SIBLINGS = {"argmax": ("nanargmax", "nancount"), "argmin": ("nanargmin", "nancount")}
"""Entries that share another's turns, as the same arguments suit them. variants.py picks them."""
IN_TURNS = [name for name in TABLE if not any(name in each for each in SIBLINGS.values())]


class Stored(NamedTuple):
    dtype: str
    view: View | str  # An `out` may also be "in place" or "overlapping".


class Spread(NamedTuple):
    """An array that broadcasts against x."""

    shape: tuple[int, ...]
    dtype: str
    view: View
    data: str


@dataclass(frozen=True)
class Case:
    seed: int
    name: str
    gradient: bool
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None
    data: str
    x: Stored
    operands: dict[str, Stored | None]
    options: dict[str, object]
    out: Stored | None
    tensors: bool
    cores: int
    shrink: int
    keywords: dict[str, Spread] = field(default_factory=dict)  # and masks, as "mask of x"

    def __str__(self):
        return "\n".join(f"{name:>9}: {value}" for name, value in vars(self).items())


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _long_side(rng, about, cores):
    """A multiple of the likely lengths of parts, with 0, 1 or 2 left over."""
    units = [unit for unit in (1, 16, 64, 256, 4096, 32 * cores, 128 * cores) if unit <= about]
    unit = pick(rng, units[-3:])
    return about // unit * unit + pick(rng, (0, 1, 1, 2))


def _shape(rng, elements, cores, quick):
    ndim = pick(rng, (1, 2, 2, 2, 2, 3, 3, 3, 4, 4, int(rng.integers(5, 10))))
    # Each length of a short row is a kernel of its own.
    sides = (
        (1, 2, 3, 3, 13, 17, 32, 33, 65, 130)
        if quick
        else (1, 1, 2, 3, *range(2, 20), 32, 33, 64, 65, 130, 257, 1025)
    )
    shape = []
    for _ in range(ndim - 1):
        room = elements // math.prod(shape) if ndim < 5 else min(4, elements // math.prod(shape))
        shape.append(pick(rng, [side for side in sides if side <= room]))
    shape.append(_long_side(rng, elements // math.prod(shape), cores))
    return tuple(rng.permutation(shape).tolist())


def _axis(rng, name, shape):
    """The longest axis is usually reduced, since cuts are made there."""
    longest = int(np.argmax(shape))
    axes = [i for i in range(len(shape)) if rng.random() < (0.75 if i == longest else 0.35)]
    if not axes and (name == "cross_entropy" or rng.random() < 0.9):
        axes = [int(rng.integers(len(shape)))]
    if len(axes) == len(shape) and rng.random() < 0.5:
        return None
    axes = [i - len(shape) * int(rng.integers(2)) for i in rng.permutation(axes).tolist()]
    return axes[0] if len(axes) == 1 else tuple(axes)


def _name(seed):
    """Taken in turns, so that any run of seeds has them all. Also whether to check gradients."""
    turn, kind = divmod(seed, 5)
    if kind == 4:
        return WITH_BACKWARD_KERNELS[turn % len(WITH_BACKWARD_KERNELS)], True
    if kind == 0 or (seed >= QUICK_SEEDS and kind < 3):
        return IN_TURNS[(turn + 13 * kind) % len(IN_TURNS)], False
    return THOROUGH[(3 * turn + kind) % len(THOROUGH)], False


def _dtypes(name, gradient, quick):
    if not quick:
        return FLOATS[:2] * 3 + FLOATS * 2 + INTEGERS * (not gradient)
    if name not in THOROUGH or gradient:
        return FLOATS[:1]
    return (
        "float32",
        "float32",
        "float64",
        "float64",
        "bfloat16",
        QUICK_INTEGERS.get(name, "float32"),
    )


def _operands(rng, name, shape, axis, dtype, gradient, tensors):
    entry, operands = TABLE[name], {}
    ndim = len(entry.spans(np.broadcast_to(0, shape), axis))
    without_statistics = name == "batch_norm training" and rng.random() < 0.2
    for operand in entry.operands:
        written = name == "batch_norm training" and operand.startswith("running")
        if operand == "target":
            choices = ("int64",) * 3 + INTEGERS[1:]
        else:
            usual = dtype if dtype in FLOATS else "float64"
            choices = (usual,) * 9 + FLOATS * 2 + INTEGERS * (not written and not gradient)
        own = pick(rng, choices)
        view = random_view(rng, ndim, own, tensors, written)
        optional = operand in ("weight", "bias") and name != "affine_channel"
        left_out = (optional and rng.random() < 0.2) or (written and without_statistics)
        operands[operand] = None if left_out else Stored(own, view)
    return operands


def _options(rng, name):
    if name == "cross_entropy":
        return {
            "reduction": pick(rng, ("none", "sum", "mean")),
            "ignore_index": pick(rng, (-100, -1, 0, 1, 255)),
        }
    return {"batched": rng.random() < 0.7} if name == "group_norm" else {}


def out_dtypes(name, dtype, may_widen=True, weights=None):
    own = result_dtype(name, dtype, weights)
    if "arg" in name:
        return [own]
    if own in INTEGERS:
        castable = [each for each in INTEGERS if np.can_cast(own, each, "same_kind")]
        return castable + ["float64"] * 3 * (name != "prod")
    size = np.dtype(own).itemsize
    narrower = [each for each in FLOATS if np.dtype(each).itemsize < size]
    return [
        own,
        *narrower,
        *[each for each in FLOATS if np.dtype(each).itemsize > size] * may_widen,
    ]


def _out(rng, name, shape, axis, dtype, options, tensors, may_widen):
    entry, own = TABLE[name], result_dtype(name, dtype)
    if not entry.takes_out or rng.random() < 0.5:
        return None
    out_dtype = own if rng.random() < 0.6 else pick(rng, out_dtypes(name, dtype, may_widen))
    if entry.maps and own == dtype and rng.random() < 0.25:
        return Stored(own, "in place")
    if rng.random() < 0.2:
        return Stored(out_dtype, "overlapping")
    ndim = _result_ndim(name, shape, axis, options)
    return Stored(out_dtype, random_view(rng, ndim, out_dtype, tensors, written=True))


def _result_ndim(name, shape, axis, options):
    if name == "cross_entropy":
        return len(shape) - 1 if options["reduction"] == "none" else 0
    return len(shape) if TABLE[name].maps else np.ones([1] * len(shape)).sum(axis).ndim


def draw(seed):
    rng, quick = np.random.default_rng(seed), seed < QUICK_SEEDS
    name, gradient = _name(seed)
    thorough = not quick or (name in THOROUGH and not gradient)
    dtype, cores = pick(rng, _dtypes(name, gradient, quick)), pick(rng, CORES)
    if not quick and rng.random() < 0.3:
        cores = int(rng.integers(1, 257))
    shrink = pick(rng, (64, 64, 128, 256) if quick else (1, 8, 16, 64, 64, 256, 256, 1024))
    # The size that the array seems to have. Past the cache, other kernels are used.
    beyond_cache = not quick or (name in ("var", "softmax") and dtype == "float32")
    most = 12e6 if beyond_cache else 10e6 / max(4, np.dtype(dtype).itemsize)
    seeming = (
        most / 100 ** rng.random() ** 1.5 if rng.random() < 0.93 else shrink * rng.uniform(1, 50)
    )
    elements = max(1, int(seeming) // shrink)
    if name == "prod":  # Its error grows with the length.
        elements = min(elements, 2000)
    shape = _shape(rng, elements, cores, quick)
    axis, tensors = _axis(rng, name, shape), gradient or rng.random() < 0.25
    kinds = ("offset", "ties", "masks") if gradient else kinds_for(name)
    data = pick(rng, kinds) if rng.random() < 0.5 else "ordinary"
    options = _options(rng, name)
    out = None if gradient else _out(rng, name, shape, axis, dtype, options, tensors, thorough)
    in_place = out is not None and out.view == "in place"
    x = Stored(dtype, random_view(rng, len(shape), dtype, tensors, written=in_place))
    operands = _operands(rng, name, shape, axis, dtype, gradient, tensors)
    return Case(
        seed, name, gradient, shape, axis, data, x, operands, options, out, tensors, cores, shrink
    )
