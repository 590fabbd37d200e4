"""What `where` and `weights` cost over the plain call and gain over the peers, and `Moments`."""

import re
import tracemalloc
from collections.abc import Callable, Sequence
from statistics import geometric_mean

import numpy as np

import tvm_reduce as tr

from .cases import SIZE_CLASSES, Case, inputs
from .keyword_cases import keyword_cases, moments_cases
from .keyword_libraries import LIBRARIES, MOMENTS_LIBRARIES, PEERS, PLAIN
from .report import Result, failures, machine, table, timed

PACKAGES = ("numpy", "scipy", "xarray", "numbagg", "jax")
PEER_TOLERANCE = 1e-2
"""Beyond this, a peer has computed something else."""
FRAMES = Case("mean_var", (64, 1024, 1024), 0)
MEMORY = "Moments memory"


def cost(result: Result) -> float:
    """Our time over the plain call's, allowing for the bytes of the mask and the weights."""
    return result.seconds["ours"] / (result.seconds[PLAIN] * (1 + result.case.operand_share))


def speed_up(result: Result) -> float:
    return result.speed_up(PEERS)


def _microseconds(result: Result, name: str) -> str:
    return f"{result.seconds[name] * 1e6:,.1f}"


def _against_peer(result: Result) -> list[str]:
    peer = result.fastest(PEERS)
    errors = (f"{result.error[name]:.0e}" for name in ("ours", peer))
    return [peer, _microseconds(result, peer), f"{speed_up(result):.2f}x", *errors]


_PEER_COLUMNS = ("Fastest peer", "Its time (us)", "Speed-up", "Our error", "Its error")


def _cases(results: Sequence[Result]) -> str:
    rows = (
        [
            each.case,
            _microseconds(each, "ours"),
            _microseconds(each, PLAIN),
            f"{cost(each):.2f}x",
            *_against_peer(each),
        ]
        for each in results
    )
    return table(("Case", "Ours (us)", "Plain (us)", "Cost", *_PEER_COLUMNS), rows)


def _spread(results: Sequence[Result], ratio: Callable[[Result], float], pick: Callable) -> list:
    worst = pick(results, key=ratio)
    return [f"{geometric_mean(map(ratio, results)):.2f}x", f"{ratio(worst):.2f}x, {worst.case}"]


def _summary(results: Sequence[Result]) -> str:
    groups = {
        "all": results,
        "where": [each for each in results if each.case.where],
        "weights": [each for each in results if each.case.weights],
        **{size: [r for r in results if r.case.size_class == size] for size in SIZE_CLASSES},
    }
    rows = (
        [name, len(members), *_spread(members, cost, max), *_spread(members, speed_up, min)]
        for name, members in groups.items()
        if members
    )
    header = (
        "Cases",
        "Count",
        "Cost, geometric mean",
        "Worst",
        "Speed-up, geometric mean",
        "Worst",
    )
    return table(header, rows)


def _moments_name(case: Case) -> str:
    return f"Moments update {case.shape}"


def _moments(results: Sequence[Result]) -> str:
    rows = (
        [_moments_name(each.case), _microseconds(each, "ours"), *_against_peer(each)]
        for each in results
    )
    return table(("Against `mean` and `var`, axis 0", "Ours (us)", *_PEER_COLUMNS), rows)


def _peak_bytes(batches: Sequence[np.ndarray]) -> int:
    moments = tr.Moments(FRAMES.axis)
    tracemalloc.start()
    for batch in batches:
        moments.update(batch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _memory() -> str:
    (frames,) = inputs(FRAMES)
    rows = []
    for count in (1, 4, 64):
        batches = np.split(frames, count)
        _peak_bytes(batches[:2])  # Loading the kernels is not part of it.
        peak = _peak_bytes(batches)
        rows.append((count, f"{peak / 1e6:.1f}", f"{peak / (8 * frames[0].size):.1f}"))
    return table(("Updates for 64 frames of 4 MB", "Peak (MB)", "float64 values per pixel"), rows)


def _is_right(result: Result) -> bool:
    errors = (result.error.get(name, 0) for name in PEERS)
    return result.is_right and not result.failed and all(e <= PEER_TOLERANCE for e in errors)


def run(seed: int, only: str) -> tuple[str, list[Result]]:
    """The report, and the results that are wrong or missing in any library."""
    cases = [each for each in keyword_cases(seed) if re.search(only, str(each))]
    updates = [each for each in moments_cases() if re.search(only, _moments_name(each))]
    calls = timed(cases, ["ours", PLAIN, *PEERS], LIBRARIES) if cases else []
    moments = timed(updates, ["ours", "NumPy"], MOMENTS_LIBRARIES) if updates else []
    parts = [machine(PACKAGES)]
    if complete := [each for each in calls if not each.failed]:
        parts += [
            "Cost is `ours / (plain * (1 + operand bytes / bytes that the plain call moves))`. "
            "The plain call has no mask or weights, and the same `dtype`.",
            _cases(complete),
            _summary(complete),
        ]
    if complete := [each for each in moments if not each.failed]:
        parts.append(_moments(complete))
    if re.search(only, MEMORY):
        parts.append(_memory())
    parts.append(failures(calls + moments))
    return "\n\n".join(filter(None, parts)), [r for r in calls + moments if not _is_right(r)]
