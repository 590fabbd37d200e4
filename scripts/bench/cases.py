"""What is timed: shapes from real models and data, and odd ones drawn from a seed."""

import math
import random
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

CORE = {
    "vector_norm": "vector_norm",
    "var": "var, std",
    "std": "var, std",
    "log_softmax": "log_softmax",
    "batch_norm_stats": "batch_norm_stats",
    "affine_channel": "affine_channel",
}
PER_CHANNEL = (
    "batch_norm_stats",
    "affine_channel",
    "batch_norm",
    "batch_norm_training",
    "group_norm",
)
MAPS = ("log_softmax", "softmax", "normalize", "layer_norm", "rms_norm", *PER_CHANNEL[1:])
PLAIN = ("sum", "prod", "mean", "max", "min", "minmax", "argmax", "argmin", "logsumexp", "mean_var")
NAN_SKIPPING = ("nansum", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin")
ALL_OPS = (*dict.fromkeys((*CORE, *PLAIN, *NAN_SKIPPING, *MAPS)), "cross_entropy")
GROUPS = 8
SIZE_CLASSES = {"tiny": 16 << 10, "small": 1 << 20, "cache": 48 << 20, "memory": math.inf}
"""Each with the bytes of input at which it ends."""
ITEMSIZE = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "uint8": 1}


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    axis: Any = -1  # the channel axis, for ops in PER_CHANNEL
    dtype: str = "float32"
    ord: float = 2
    backward: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def size_class(self) -> str:
        return next(name for name, limit in SIZE_CLASSES.items() if self.nbytes < limit)

    @property
    def other_axes(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i != self.axis % len(self.shape))

    def __str__(self) -> str:
        order = f" p={self.ord:g}" if self.op == "vector_norm" else ""
        return (
            f"{self.op}{order} {'x'.join(map(str, self.shape))} axis={self.axis} {self.dtype}"
            + " with backward" * self.backward
        )


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1_000_003, dtype="float32")


def inputs(case: Case) -> list[np.ndarray]:
    """x, then the op's parameters, in float32 unless the case's dtype is wider or an integer."""
    x = np.resize(_noise(), case.shape)
    if case.dtype == "uint8":
        x = (x * 40 + 120).clip(0, 255).astype("uint8")
    elif case.op == "prod":
        x = 1 + x / 1024
    elif case.op in NAN_SKIPPING:
        x[x > 1.6] = np.nan
    elif "softmax" in case.op or case.op in ("logsumexp", "cross_entropy"):
        x *= 3
    rng, arrays = np.random.default_rng(1), [x]
    if case.op == "cross_entropy":
        return [x, rng.integers(0, case.shape[case.axis], np.delete(case.shape, case.axis))]
    count = {"rms_norm": 1, "batch_norm": 4}.get(case.op, 2 * (case.op in MAPS[3:]))
    arrays += [rng.uniform(0.5, 1.5, case.shape[case.axis]).astype("float32") for _ in range(count)]
    return [each.astype("float64") for each in arrays] if case.dtype == "float64" else arrays


def odd_shape(rng: random.Random, *sizes: int) -> tuple[int, ...]:
    """Within a quarter of each size."""
    return tuple(rng.randint(size * 3 // 4, size * 5 // 4) for size in sizes)


def forward_cases(seed: int) -> list[Case]:
    odd = partial(odd_shape, random.Random(seed))
    tokens, nchw, nhwc = (2048, 768), (16, 256, 28, 28), (16, 28, 28, 256)
    images, classes = (16, 224, 224, 3), (4, 21, 128, 128)
    cases = [
        Case(op, (2, 8, 3, 3), 1) if op in PER_CHANNEL else Case(op, odd(8, 24)) for op in ALL_OPS
    ]
    cases += [Case("vector_norm", odd(2000, 500), ord=p) for p in (0, 1, 2, 3, math.inf, 1.5)]
    cases += [
        Case("vector_norm", odd(2_000_000), None),
        Case("vector_norm", (*odd(300_000), 3)),
        Case("vector_norm", odd(1500, 1000), 0),
        Case("vector_norm", tokens, dtype="float16"),
        Case("vector_norm", odd(1000, 700), dtype="float64"),
        Case("var", tokens),
        Case("var", odd(3_000_000), None),
        Case("var", (1024, 1024), 0),
        Case("var", (*odd(400_000), 2)),
        Case("var", odd(20_000, 50), 0, "float64"),
        Case("var", odd(3000, 900), dtype="bfloat16"),
        Case("std", odd(10_000, 100)),
        Case("std", images, (0, 1, 2), "uint8"),
        Case("log_softmax", (32, 50257)),
        Case("log_softmax", (512, 1000)),
        Case("log_softmax", (*odd(60_000), 10)),
        Case("log_softmax", classes, 1),
        Case("log_softmax", odd(300, 1500), dtype="float64"),
        Case("log_softmax", (64, 32000), dtype="bfloat16"),
        Case("batch_norm_stats", nchw, 1),
        Case("batch_norm_stats", (32, 512, 7, 7), 1),
        Case("batch_norm_stats", nhwc, -1),
        Case("batch_norm_stats", images, -1),
        Case("batch_norm_stats", nhwc, -1, "bfloat16"),
        Case("batch_norm_stats", odd(12, 90, 35, 35), 1, "float16"),
        Case("affine_channel", (8, 256, 28, 28), 1),
        Case("affine_channel", (32, 512, 7, 7), 1),
        Case("affine_channel", odd(8, 30, 30, 150), -1),
        Case("affine_channel", (8, 224, 224, 3), -1),
        Case("affine_channel", nhwc, -1, "bfloat16"),
    ]
    for op in (*PLAIN, *NAN_SKIPPING):
        cases += [Case(op, odd(2000, 700)), Case(op, odd(4000, 300), 0)]
    cases += [
        Case("sum", odd(2_000_000), None),
        Case("sum", (*odd(400_000), 3)),
        Case("mean", images, (0, 1, 2), "uint8"),
        Case("mean", (32, 2048, 7, 7), (2, 3)),
        Case("argmax", classes, 1),
        Case("nanmean", odd(365, 60, 90), 0, "float64"),
        Case("softmax", (32, 50257)),
        Case("softmax", (12, 256, 256)),
        Case("softmax", classes, 1),
        Case("softmax", odd(1000, 1000), dtype="float16"),
        Case("normalize", odd(3000, 384)),
        Case("normalize", (*odd(300_000), 3)),
        Case("layer_norm", tokens),
        Case("layer_norm", odd(8000, 96)),
        Case("layer_norm", tokens, dtype="bfloat16"),
        Case("rms_norm", (256, 4096)),
        Case("rms_norm", (512, 4096), dtype="bfloat16"),
        Case("group_norm", (2, 320, 48, 48), 1),
        Case("group_norm", (2, 48, 48, 320), -1),
        Case("batch_norm", (8, 256, 28, 28), 1),
        Case("batch_norm_training", (8, 256, 28, 28), 1),
        Case("batch_norm_training", (8, 28, 28, 256), -1),
        Case("cross_entropy", (32, 50257)),
        Case("cross_entropy", odd(1000, 1000)),
        Case("cross_entropy", classes, 1),
    ]
    cases += [
        Case("vector_norm", odd(64, 384)),
        Case("vector_norm", odd(30_000), None),
        Case("vector_norm", (*odd(5000), 3)),
        Case("var", odd(200, 300)),
        Case("var", odd(1000, 30), 0),
        Case("std", odd(500, 200), 0, "float64"),
        Case("log_softmax", (1, 50257)),
        Case("log_softmax", odd(64, 1000)),
        Case("log_softmax", (*odd(1000), 21)),
        Case("batch_norm_stats", odd(4, 64, 14, 14), 1),
        Case("batch_norm_stats", odd(256, 256), 1),
        Case("affine_channel", odd(4, 64, 14, 14), 1),
        Case("affine_channel", odd(4, 14, 14, 64), -1),
        Case("sum", odd(300, 300), 0),
        Case("mean", odd(2000, 20)),
        Case("argmax", odd(64, 1000)),
        Case("softmax", (12, *odd(64, 64))),
        Case("layer_norm", (*odd(32), 768)),
        Case("rms_norm", (*odd(16), 4096), dtype="bfloat16"),
        Case("group_norm", (2, 64, *odd(16, 16)), 1),
        Case("cross_entropy", odd(128, 100)),
    ]
    return [
        *cases,
        Case("vector_norm", odd(64_000_000), None),
        Case("vector_norm", odd(80_000, 768)),
        Case("vector_norm", (*odd(20_000_000), 3)),
        Case("var", odd(16_000, 4000)),
        Case("var", (16384, 4096), 0),
        Case("log_softmax", (1024, 50257)),
        Case("batch_norm_stats", (64, 256, 56, 56), 1),
        Case("batch_norm_stats", (64, 56, 56, 256), -1),
        Case("affine_channel", (64, 256, 56, 56), 1),
        Case("affine_channel", (64, 56, 56, 256), -1),
        Case("sum", odd(60_000, 1000), 0),
        Case("max", odd(60_000, 1000)),
        Case("nanmean", (*odd(20_000_000), 3), 0),
        Case("softmax", odd(50_000, 1000)),
        Case("layer_norm", (65536, 768)),
    ]


def backward_cases(seed: int) -> list[Case]:
    rows = random.Random(seed).randint(700, 1300)
    shapes = {
        "softmax": [((12, 256, 256), -1), ((rows, 77), -1)],
        "log_softmax": [((32, 50257), -1), ((4, 21, 128, 128), 1)],
        "cross_entropy": [((64, 50257), -1), ((rows, 1000), -1), ((4, 21, 128, 128), 1)],
        "layer_norm": [((2048, 768), -1), ((rows, 96), -1), ((64, 768), -1)],
        "rms_norm": [((256, 4096), -1), ((rows, 384), -1)],
        "group_norm": [((2, 320, 48, 48), 1), ((2, 48, 48, 320), -1)],
        "batch_norm_training": [
            ((8, 256, 28, 28), 1),
            ((8, 28, 28, 256), -1),
            ((32, 512, 7, 7), 1),
        ],
    }
    cases = [Case(op, *each, backward=True) for op, own in shapes.items() for each in own]
    return [*cases, Case("layer_norm", (2048, 768), -1, "bfloat16", backward=True)]
