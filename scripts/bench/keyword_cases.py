"""Calls with a mask or weights: on tables, on attention scores and on (time, lat, lon) fields."""

import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .cases import ITEMSIZE, MAPS, Case, odd_shape

Shape = tuple[int, ...]


def _name(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class KeywordCase(Case):
    where: Shape = ()
    weights: Shape = ()
    is_masked_array: bool = False
    result_dtype: str | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(int(axis) % len(self.shape) for axis in np.atleast_1d(self.axis))

    @property
    def operand_share(self) -> float:
        """The bytes of the mask and the weights, over those that the plain call moves."""
        sizes = ((self.where, 1), (self.weights, ITEMSIZE[self.dtype]))
        kept = math.prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)
        results = math.prod(self.shape) if self.op in MAPS else kept
        moved = self.nbytes + results * ITEMSIZE[self.result_dtype or self.dtype]
        return sum(math.prod(shape) * size for shape, size in sizes if shape) / moved

    def __str__(self) -> str:
        words = (
            super().__str__(),
            "numpy.ma" if self.is_masked_array else self.where and f"where={_name(self.where)}",
            self.weights and f"weights={_name(self.weights)}",
            self.result_dtype and f"dtype={self.result_dtype}",
        )
        return " ".join(filter(None, words))


class Operands(NamedTuple):
    x: Any
    where: Any
    weights: Any


def operands(case: KeywordCase, x: np.ndarray) -> Operands:
    """The mask keeps 70%, at random. What it leaves out is NaN, so that nobody may use that."""
    rng = np.random.default_rng(2)

    def uniform(shape: Shape) -> np.ndarray:
        return np.resize(rng.random(100_003, dtype="float32"), shape)

    where = uniform(case.where) < 0.7 if case.where else None
    weights = (uniform(case.weights) + 0.5).astype(case.dtype) if case.weights else None
    return Operands(x if where is None else np.where(where, x, np.nan), where, weights)


def keyword_cases(seed: int) -> list[KeywordCase]:
    rng = random.Random(seed)
    rows, columns, small = (odd_shape(rng, *n) for n in ((2000, 700), (4000, 300), (200, 300)))
    field, scores = odd_shape(rng, 120, 90, 180), (12, *odd_shape(rng, 256, 256))
    triples, tens = (*odd_shape(rng, 400_000), 3), (*odd_shape(rng, 100_000), 10)
    table, years = odd_shape(rng, 30_000, 1000), odd_shape(rng, 480, 180, 360)
    case, space = KeywordCase, (1, 2)
    return [
        case("sum", rows, where=rows),
        case("sum", columns, 0, weights=columns),
        case("sum", triples, where=triples),
        case("sum", columns, 0, where=columns, result_dtype="float64"),
        case("mean", small, where=small),
        case("mean", rows, weights=rows[1:]),
        case("mean", field, space, where=field[1:]),
        case("mean", field, 0, where=field, is_masked_array=True),
        case("var", rows, where=rows),
        case("var", columns, 0, weights=(columns[0], 1)),
        case("var", tens, weights=tens),
        case("var", columns, 0, "float64", where=columns),
        case("nanmean", field, space, weights=(field[1], 1)),
        case("nanvar", columns, 0, where=(columns[0], 1)),
        case("max", columns, 0, where=columns),
        case("logsumexp", rows, weights=rows),
        case("logsumexp", rows, where=rows[1:]),
        case("softmax", scores, where=scores[1:]),
        case("sum", table, weights=table),
        case("mean", years, space, where=years[1:], weights=(years[1], 1)),
        case("var", table, 0, where=table),
        case("nanvar", years, space, weights=(years[1], 1)),
        case("max", table, where=table),
        case("softmax", table, where=table),
    ]


def moments_cases() -> list[Case]:
    return [Case("mean_var", (64, 10**power), 0) for power in range(2, 7)]
