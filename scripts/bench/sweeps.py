"""Checks of this library against itself: cliffs, dtypes, threads, growth and start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

import tvm_reduce as tr

from .timing import seconds_per_call

ELEMENTS = 1 << 20
LENGTHS = sorted(
    {
        *range(1, 70),
        *(
            n + step
            for n in (96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4095)
            for step in (-1, 0, 1)
        ),
    }
)
_NOISE = np.random.default_rng(0).standard_normal(ELEMENTS, dtype="float32")
Row = tuple[str, str]


def _call(op: str, x: np.ndarray, axis: int) -> Callable[[], Any]:
    """`axis`, 0 or 1, is the reduced one. For the per-channel ops, the other has the channels."""
    if op == "affine_channel":
        ones = np.ones(x.shape[1 - axis], x.dtype if x.itemsize == 8 else "float32")
        return partial(tr.affine_channel, x, ones, ones, channel_axis=1 - axis)
    return partial(getattr(tr, op), x, axis=axis)


def _seconds(op: str, x: np.ndarray, axis: int, budget: float = 0.004) -> float:
    call = _call(op, x, axis)
    call()
    return min(seconds_per_call(call, budget) for _ in range(3))


def _ratio(top: Callable[[], float], bottom: Callable[[], float]) -> float:
    """Of two timings, taken in turns so that the host's load cancels."""
    return median(top() / bottom() for _ in range(7))


def _slowdown(op: str, x: np.ndarray, plain: np.ndarray, axis: int) -> float:
    return _ratio(*(partial(_seconds, op, each, axis, 0.001) for each in (x, plain)))


def _matrix(length: int, elements: int = ELEMENTS) -> np.ndarray:
    return np.resize(_NOISE, (elements // length, length))


OPS = ("vector_norm", "var", "log_softmax", "affine_channel")


ArrayOfLength = Callable[[int], np.ndarray]
SHORT = range(2, 70)
CLIFF_SWEEPS: dict[str, tuple[ArrayOfLength, int, Sequence[int]]] = {
    "reduced length": (_matrix, 1, LENGTHS),
    "channel count": (_matrix, 0, LENGTHS),
    "reduced length of `x[:, ::2]`": (lambda n: _matrix(2 * n)[:, ::2], 1, SHORT),
    "inner size under a middle axis": (lambda n: _matrix(50 * n).reshape(-1, 50, n), 1, SHORT),
}


def length_profile(op: str, array_for: ArrayOfLength, axis: int, lengths: Sequence[int]) -> Any:
    """The best of three sweeps, as a busy spell on the host would look like a cliff."""
    sweeps = [
        [_seconds(op, x, axis, 0.001) / x.size for x in map(array_for, lengths)] for _ in range(3)
    ]
    return np.min(sweeps, axis=0)


def cliffs() -> Iterator[Row]:
    for name, sweep in CLIFF_SWEEPS.items():
        lengths, found = sweep[2], []
        for op in OPS:
            steps = np.exp(np.abs(np.diff(np.log(length_profile(op, *sweep)))))
            found.append(f"{op} {steps.max():.2f}x after {lengths[steps.argmax()]}")
        yield f"{name}, {lengths[0]} to {lengths[-1]:,}: largest step", ", ".join(found)


def hard_data() -> Iterator[Row]:
    plain = _matrix(1000)
    unaligned = np.empty(plain.nbytes + 1, "uint8")[1:].view("float32").reshape(plain.shape)
    unaligned[...] = plain
    inputs = {
        "unaligned data": (unaligned, OPS),
        "power-of-two strides": (_matrix(1024), OPS),
        "rows of zeros": (np.full_like(plain, 0), OPS),
        "half-masked logits": (np.where(plain > 0, plain, -np.inf), ("log_softmax", "softmax")),
        "logits that underflow": (plain * 60, ("log_softmax", "softmax")),
    }
    for name, (x, ops) in inputs.items():
        ratio, op, axis = max(
            (_slowdown(op, x, plain, axis), op, axis) for op in ops for axis in (0, 1)
        )
        yield f"{name}: worst time over ordinary data", f"{ratio:.2f}x, {op} axis={axis}"


def dtypes() -> Iterator[Row]:
    x = _matrix(1000)
    for dtype in ("float16", "bfloat16", "float64"):
        ops = [
            op for op in (*OPS, "sum", "layer_norm") if dtype != "float64" or "softmax" not in op
        ]
        ratios = {op: max(_slowdown(op, x.astype(dtype), x, axis) for axis in (0, 1)) for op in ops}
        yield (
            f"{dtype} time over float32, on the worse axis",
            ", ".join(f"{op} {ratio:.2f}" for op, ratio in ratios.items()),
        )


def _on_threads(count: int, op: str, x: np.ndarray, axis: int) -> float:
    tr.set_num_threads(count)
    return _seconds(op, x, axis, 0.002)


def threads() -> Iterator[Row]:
    before = tr.get_num_threads()
    for kilobytes in (64, 256, 1024, 4096):
        x, gains = _matrix(500, kilobytes * 256), {}
        for op in OPS:
            gains[op] = min(
                _ratio(*(partial(_on_threads, count, op, x, axis) for count in (1, 2)))
                for axis in (0, 1)
            )
        yield (
            f"two threads over one at {kilobytes} KiB, on the worse axis",
            ", ".join(f"{op} {gain:.2f}" for op, gain in gains.items()),
        )
    tr.set_num_threads(before)


def growth() -> Iterator[Row]:
    small, large = _matrix(1000, 50 * ELEMENTS), _matrix(1000, 500 * ELEMENTS)
    ratios = {
        op: max(_seconds(op, large, axis) / _seconds(op, small, axis) for axis in (0, 1))
        for op in ("sum", *OPS)
    }
    yield (
        "time for 2 GB over time for 200 MB, on the worse axis",
        ", ".join(f"{op} {ratio:.1f}" for op, ratio in ratios.items()),
    )


_START_UP = """
import time, numpy as np
def timed(action):
    start = time.perf_counter(); action(); print(time.perf_counter() - start)
timed(lambda: __import__("tvm_reduce"))
import tvm_reduce as tr
x = np.ones((100, 1000), "float32")
timed(lambda: tr.var(x, 1))
timed(lambda: tr.layer_norm(x))
"""


def start_up() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as store:
        cold, warm = (
            list(
                map(
                    float,
                    subprocess.check_output(
                        [sys.executable, "-c", _START_UP],
                        env=os.environ | {"TVM_REDUCE_CACHE": store},
                    ).split(),
                )
            )
            for _ in range(2)
        )
    yield "`import tvm_reduce`, after NumPy", f"{warm[0] * 1e3:.0f} ms"
    yield "first call ever", f"{cold[1]:.1f} s"
    yield "a further new kernel", f"{cold[2]:.2f} s"
    yield (
        "first call of a stored kernel",
        f"{warm[1] * 1e3:.0f} ms; {warm[2] * 1e3:.0f} ms for the next",
    )


SWEEPS = (start_up, cliffs, hard_data, dtypes, threads, growth)
