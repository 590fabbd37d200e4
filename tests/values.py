"""Data for any entry of the table, much of which takes the kernels' conditional passes."""

import ml_dtypes
import numpy as np
from expectation import FLOATS

HARD = ("huge", "tiny", "two scales", "offset", "outliers", "ties", "nan", "inf", "masks")
WEIGHTS = ("ordinary", "wide", "huge", "tiny", "one dominant", "negative")


def sample(shape, dtype="float32", name="", seed=0, offset=0.0):
    x = np.random.default_rng(seed).standard_normal(shape)
    if name == "prod":
        return np.asarray(np.exp(x / 2 / x.size**0.5) * np.sign(x)).astype(dtype)
    if name.startswith("nanarg"):  # They refuse a slice of only NaN, so no two NaN are neighbours.
        x = np.where((x > 0) & (sum(np.indices(x.shape, sparse=True)) % 3 == 0), np.nan, x)
    elif name.startswith("nan"):
        x = np.where(x > 1, np.nan, x)
    # A float64 result near zero cannot be relatively exact where max and log(sum) cancel.
    return np.asarray(
        np.abs(x) if (name, dtype) == ("logsumexp", "float64") else x * 2 + offset
    ).astype(dtype)


def kinds_for(name):
    """The kinds of data on which an entry has a promised result."""
    if name == "prod":  # It may overflow on the way.
        return ("nan", "inf")
    # With a logit of +inf, the loss is inf - inf.
    return tuple(kind for kind in HARD if (name, kind) != ("cross_entropy", "inf"))


def _some(rng, shape):
    """A few places, a long run of them, many, or one whole slice."""
    chosen = np.zeros(shape, bool)
    how = rng.integers(4)
    if how == 0:
        chosen.flat[rng.choice([0, rng.integers(chosen.size), chosen.size - 1], 2)] = True
    elif how == 1:
        start, stop = sorted(rng.choice([0, *rng.integers(chosen.size, size=2), chosen.size], 2))
        chosen.reshape(-1)[start : stop + 1] = True
    elif how == 2:
        chosen = rng.random(shape) < 0.4
    else:
        chosen.swapaxes(0, rng.integers(len(shape)))[-1] = True
    return chosen


def _hardened(rng, x, kind, dtype):
    info = ml_dtypes.finfo(dtype)
    largest, smallest = float(info.max), float(info.tiny)
    within_one = np.clip(x / 8, -1, 1)
    if kind == "huge":
        return within_one * rng.choice([largest, largest / 64, largest**0.6])
    if kind == "tiny":
        return x * rng.choice([smallest * 4, smallest**0.6])
    if kind == "two scales":
        return np.where(_some(rng, x.shape), x * largest**0.6, x * rng.choice([0, smallest**0.6]))
    if kind == "offset":
        return 1000 * (1 + x * float(info.eps) * rng.choice([0.3, 30]))
    if kind == "outliers":
        return np.where(_some(rng, x.shape), 1e4, x * 1e-3 + 0.1)
    if kind == "ties":
        return np.sign(np.round(x / 6))
    special = {"nan": np.nan, "inf": rng.choice([np.inf, np.inf, -np.inf]), "masks": -np.inf}
    return np.where(_some(rng, x.shape), special[kind], x)


def _integers(rng, shape, dtype, kind):
    """Ordinary ones are small, and others use the type's whole range."""
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if kind == "ordinary":
        low, high = max(low, -9), min(high, 9)
    elif kind == "offset":
        low = max(low, high - 9)
    return rng.integers(low, high, shape, dtype, endpoint=True)


def values(rng, name, shape, dtype, kind="ordinary", in_float64=False):
    """`in_float64` says that the work will be that wide, whatever the dtype."""
    if dtype in FLOATS:
        x = sample(shape, "float64", "" if name == "logsumexp" else name, rng.integers(2**32))
        x = (x if kind == "ordinary" else _hardened(rng, x, kind, dtype)).astype(dtype)
    else:
        x = _integers(rng, shape, dtype, kind)
    if name == "prod" and dtype not in (*FLOATS, "bool"):
        return x | 1  # Even factors would soon make it 0.
    if name == "logsumexp" and (in_float64 or dtype not in ("float32", "float16", "bfloat16")):
        # As in `sample`: float64 is not relatively exact where max and log(sum) cancel.
        with np.errstate(invalid="ignore"):
            return np.where(x > -50, np.abs(x), x)
    return x


def selection(rng, shape):
    """A `where` or a mask. Long runs, whole slices or all of it may be of one value."""
    chosen = _some(rng, shape or (1,))
    if rng.random() < 0.5:
        chosen |= _some(rng, chosen.shape)
    return (~chosen if rng.random() < 0.6 else chosen).reshape(shape)


def _float_weights(rng, shape, dtype, kind):
    info, ordinary = ml_dtypes.finfo(dtype), rng.uniform(0.25, 1, shape)
    reach = min(1e30, float(info.max))
    if kind == "wide":
        return reach ** rng.uniform(-1, 1, shape)
    if kind == "one dominant":
        few = rng.random(shape) < rng.choice([0, 0.01])
        few.flat[rng.integers(few.size)] = True
        return ordinary * np.where(few, reach, rng.choice([1, 1 / reach]))
    if kind == "negative":  # Their sums are exact, so it is clear which of them are 0.
        return np.ceil(ordinary * 32) / 8 * np.where(_some(rng, shape), -1, 1)
    largest, smallest = float(info.max), float(info.tiny)
    scales = {"huge": [largest, largest**0.6], "tiny": [smallest * 4, smallest**0.6]}
    return ordinary * rng.choice(scales.get(kind, [2]))


def weights_of(rng, shape, dtype, kind="ordinary"):
    """Half of the draws have zeros."""
    full = shape or (1,)
    if dtype in FLOATS:
        weights = _float_weights(rng, full, dtype, kind).astype(dtype)
    else:
        weights = _integers(rng, full, dtype, "offset" if kind == "huge" else "ordinary")
        weights = weights if kind == "negative" else np.abs(weights)
    if rng.random() < 0.5:
        weights[_some(rng, full)] = 0
    return weights.reshape(shape)


def spoil(rng, array, used):
    """Write NaN, inf and huge values wherever `array`, once broadcast, is not `used`."""
    if array.dtype.name not in FLOATS:
        return
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    shape = np.broadcast_shapes(array.shape, np.shape(used))
    lined_up = (1,) * (len(shape) - stored.ndim) + stored.shape
    repeats = tuple(axis for axis, size in enumerate(lined_up) if size == 1)
    unused = ~np.broadcast_to(used, shape).any(repeats).reshape(stored.shape)
    largest = float(ml_dtypes.finfo(array.dtype.name).max)
    spoilers = rng.permutation([np.nan, np.inf, -np.inf, largest, -largest])[: rng.integers(1, 6)]
    stored[unused] = rng.choice(spoilers, unused.sum())
