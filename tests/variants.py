"""Adds keywords and masks to a drawn case, from a random stream of their own.

Each combination is a kernel of its own, so quick seeds have few, and the first of them have none.
"""

from dataclasses import replace

import numpy as np
from cases import QUICK_SEEDS, SIBLINGS, Spread, out_dtypes, pick
from exact import axes_of
from expectation import FLOATS, INTEGERS
from table import TABLE, TAKING_MASKS
from values import WEIGHTS, values
from views import random_view

PLAIN_SEEDS = 5000
QUICK_KEYWORDS = {
    ("var", "float32"): {"where", "weights"},
    ("var", "float64"): {"weights"},
    ("nansum", "float32"): {"weights"},
    ("argmax", "float32"): {"masks"},
    ("softmax", "float32"): {"where"},
}
FORMS = ("full", "reduced", "kept", "some axes", "lower rank", "0-d")


def broadcast_shape(rng, form, shape, axis):
    """A shape that broadcasts to `shape`."""
    if form in ("lower rank", "0-d"):
        return () if form == "0-d" else shape[rng.integers(1, max(2, len(shape))) :]
    reduced = np.isin(range(len(shape)), axes_of(np.broadcast_to(0, shape), axis))
    spans = {"full": True, "reduced": reduced, "kept": ~reduced}
    return tuple(np.where(spans.get(form, rng.random(len(shape)) < 0.5), shape, 1).tolist())


def _on_offer(case):
    entry = TABLE[case.name]
    if case.gradient:
        return [each for each in entry.keywords if each == "where"]
    offered = [each for each in entry.keywords if each != "dtype" or not case.out]
    return offered + ["masks"] * (case.name in TAKING_MASKS and not case.tensors and not case.out)


def _quick_keywords(case):
    keywords = QUICK_KEYWORDS.get((case.name, case.x.dtype), set())
    is_usual = not case.out or case.out.dtype == case.x.dtype
    return keywords if is_usual and keywords <= set(_on_offer(case)) else set()


def _free_keywords(rng, case):
    offered = _on_offer(case)
    if not offered or rng.random() < 0.5:
        return set()
    # A dtype builds the most kernels for the least that is new.
    chances = np.array([0.2 if each == "dtype" else 0.45 for each in offered])
    chosen = {each for each, chance in zip(offered, chances) if rng.random() < chance}
    return chosen or {str(rng.choice(offered, p=chances / chances.sum()))}


def _spread(rng, case, dtype, shape=None, kind="mask"):
    if shape is None:
        shape = broadcast_shape(rng, pick(rng, ("full", "full", *FORMS)), case.shape, case.axis)
    return Spread(shape, dtype, random_view(rng, len(shape), dtype, case.tensors), kind)


def _arrays(rng, case, keywords):
    quick, arrays = case.seed < QUICK_SEEDS, {}
    if "where" in keywords:
        arrays["where"] = _spread(rng, case, "bool")
    if "weights" in keywords:
        usual = case.x.dtype if case.x.dtype in FLOATS else "float64"
        dtype = usual if quick else pick(rng, (usual,) * 20 + FLOATS * 3 + INTEGERS)
        arrays["weights"] = _spread(rng, case, dtype, kind=pick(rng, WEIGHTS))
    if "masks" in keywords:
        shapes = {"x": case.shape} | {name: each.shape for name, each in arrays.items()}
        masked = [name for name in shapes if rng.random() < 0.6] or ["x"]
        arrays |= {f"mask of {name}": _spread(rng, case, "bool", shapes[name]) for name in masked}
    return arrays


def _initial(rng, case):
    """A value like those of x, and exact in its dtype."""
    kind = pick(rng, (case.data, "ordinary", "ordinary", "inf", "nan"))
    value = pick(rng, values(rng, "", (4,), case.x.dtype, kind))
    return float(value) if case.x.dtype in FLOATS else value.item()


def with_keywords(case):
    rng, quick = np.random.default_rng([case.seed, 2]), case.seed < QUICK_SEEDS
    if case.seed < PLAIN_SEEDS:
        return case
    if not quick and case.name in SIBLINGS:
        case = replace(case, name=pick(rng, (case.name, *SIBLINGS[case.name])))
    keywords = _quick_keywords(case) if quick else _free_keywords(rng, case)
    arrays, options, out = _arrays(rng, case, keywords), dict(case.options), case.out
    if "initial" in TABLE[case.name].keywords and keywords & {"where", "initial"}:
        options["initial"] = _initial(rng, case)
    weights = arrays["weights"].dtype if "weights" in arrays else None
    if "dtype" in keywords:
        options["dtype"] = pick(rng, out_dtypes(case.name, case.x.dtype, weights=weights))
    if weights and out and out.dtype in INTEGERS:  # A weighted sum of integers is a float.
        out = out._replace(dtype="float64")
    return replace(case, keywords=arrays, options=options, out=out)
