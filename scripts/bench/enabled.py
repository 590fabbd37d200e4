"""The benchmark's cases as plain PyTorch calls, with and without `enable`, in turns."""

import ctypes
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm_reduce.torch import disable, enable

from .cases import SIZE_CLASSES, Case, backward_cases, forward_cases, inputs
from .libraries import as_tensors, torch_eager
from .report import TOLERANCE, table
from .timing import error_of, sample_of, seconds_per_call

ROUNDS = 5
ROUND_SECONDS = 0.01
WORST = 8
UNREACHED = ("affine_channel", "batch_norm_stats")
"""PyTorch's forms of these call no operator that is replaced."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Result(NamedTuple):
    case: Case
    stock: float
    enabled: float
    is_right: bool

    @property
    def speedup(self) -> float:
        return self.stock / self.enabled

    @property
    def added(self) -> float:
        return self.enabled - self.stock


def _is_right(case: Case, ours: list, stock: list) -> bool:
    """Where the two differ, ours must be the nearer to PyTorch's result in float64."""
    tolerance = TOLERANCE["float32" if case.dtype == "uint8" else case.dtype]
    if error_of(ours, stock) <= tolerance:
        return True
    wide = replace(case, dtype="float64")
    rounded = [
        each.double() if each.is_floating_point() else each
        for each in as_tensors(case, inputs(case))
    ]
    exact = sample_of(torch_eager(wide, [each.numpy() for each in rounded])())
    return error_of(ours, exact) <= max(tolerance, error_of(stock, exact))


def measure(case: Case) -> Result:
    call, samples, times = torch_eager(case, inputs(case)), {}, {disable: [], enable: []}
    for _ in range(1 if case.size_class == "memory" else ROUNDS):
        for switch, own in times.items():
            with switch():
                if switch not in samples:
                    samples[switch] = sample_of(call())
                own.append(seconds_per_call(call, ROUND_SECONDS))
    is_right = _is_right(case, samples[enable], samples[disable])
    return Result(case, *map(statistics.median, times.values()), is_right)


def _summary(results: Sequence[Result]) -> str:
    groups = {
        "all": results,
        "all that reach a replaced operator": [r for r in results if r.case.op not in UNREACHED],
        **{name: [r for r in results if r.case.size_class == name] for name in SIZE_CLASSES},
        "with backward": [r for r in results if r.case.backward],
    }
    rows = (
        (name, len(own), f"{statistics.geometric_mean(r.speedup for r in own):.2f}x")
        for name, own in groups.items()
        if own
    )
    return table(("Cases", "Count", "Geometric mean"), rows)


def _listing(title: str, results: Sequence[Result]) -> str:
    rows = (
        (r.case, *(f"{t * 1e6:.1f}" for t in (r.stock, r.enabled, r.added)), f"{r.speedup:.2f}x")
        for r in results
    )
    return table((title, "Stock, us", "Enabled, us", "Added, us", "Speed-up"), rows)


def run(seed: int, only: str) -> tuple[str, list[Result]]:
    """The report, and the cases whose results are wrong."""
    # Else glibc returns freed results to the system now and then, and luck decides who pays.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    cases = forward_cases(seed) + backward_cases(seed)
    results = [measure(each) for each in cases if re.search(only, str(each))]
    reached = [each for each in results if each.case.op not in UNREACHED]
    parts = (
        _listing("Case", results),
        _listing("Worst ratios", sorted(reached, key=lambda r: r.speedup)[:WORST]),
        _listing("Most added time", sorted(reached, key=lambda r: -r.added)[:WORST]),
        _summary(results),
    )
    return "\n\n".join(parts), [each for each in results if not each.is_right]
