"""The five core kernels beside NumPy: time, and error against float64."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from bench.cases import Case, inputs
from bench.libraries import array_formula, ours_on_numpy
from bench.timing import error_of, sample_of, seconds_per_call

CASES = (
    Case("vector_norm", (2048, 768)),
    Case("var", (2048, 768)),
    Case("log_softmax", (32, 50257)),
    Case("batch_norm_stats", (16, 28, 28, 256), -1),
    Case("affine_channel", (8, 256, 28, 28), 1),
)


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def main() -> None:
    print(f"\n{'float32':34}{'tvm_reduce':>19}{'NumPy':>21}")
    print(f"{'':34}{'us':>9}{'error':>10}{'us':>11}{'error':>10}{'speed-up':>10}")
    for case in CASES:
        arrays = inputs(case)
        formula = array_formula(case, np, SimpleNamespace(log_softmax=log_softmax))
        exact = sample_of(formula(*(each.astype("float64") for each in arrays)))
        calls = ours_on_numpy(case, arrays), partial(formula, *arrays)
        errors = [error_of(sample_of(call()), exact) for call in calls]
        ours, theirs = (seconds_per_call(call, 0.3) * 1e6 for call in calls)
        name = " ".join(str(case).split()[: 2 + (case.op == "vector_norm")])
        print(
            f"{name:34}{ours:9.0f}{errors[0]:10.0e}"
            f"{theirs:11.0f}{errors[1]:10.0e}{theirs / ours:9.1f}x"
        )


if __name__ == "__main__":
    main()
