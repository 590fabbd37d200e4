"""One process per library, timed in alternating rounds. All but one are stopped at any time."""

import multiprocessing
import os
import signal
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from .cases import Case, inputs
from .libraries import LIMITS, REFERENCE, Library

ROUNDS = 5
ROUND_SECONDS = 0.04
SAMPLES = 500


def seconds_per_call(function: Callable[[], Any], budget: float = ROUND_SECONDS) -> float:
    """The median over batches of about a millisecond, after a first call that is not counted."""
    batch = max(1, min(200, int(1e-3 / timeit.timeit(function, number=1))))
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        times.append(timeit.timeit(function, number=batch) / batch)
    return statistics.median(times)


def sample_of(result: Any) -> list[np.ndarray]:
    """Evenly spread elements of each result, to check."""
    samples = []
    if hasattr(result, "merge"):  # Moments
        result = result.mean(), result.var()
    for each in result if isinstance(result, tuple | list) else [result]:
        flat = (
            each.detach().double().numpy().ravel()
            if hasattr(each, "detach")
            else np.ma.filled(np.asanyarray(each), np.nan).ravel()
        )
        samples.append(flat[:: flat.size // SAMPLES | 1].astype("float64"))
    return samples


def _serve(library: Library, pipe: Any) -> None:
    warnings.simplefilter("ignore")
    function = None
    while True:
        request = pipe.recv()
        if request is None:
            pipe.send(seconds_per_call(function))
            continue
        function = None
        try:
            function = library(request, inputs(request))
            pipe.send(function and sample_of(function()))
        except Exception as error:
            pipe.send(repr(error)[:200])


@contextmanager
def _process(library: Library) -> Iterator[Callable[[Case | None], Any]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(library, theirs))
    process.start()
    theirs.close()

    def ask(request: Case | None) -> Any:
        os.kill(process.pid, signal.SIGCONT)
        ours.send(request)
        answer = ours.recv()
        os.kill(process.pid, signal.SIGSTOP)  # Its idle threads may still be spinning.
        return answer

    try:
        yield ask
    finally:
        process.kill()


def error_of(sample: list[np.ndarray], exact: list[np.ndarray]) -> float:
    """The largest difference, relative to the largest value."""
    return max(
        float(np.nanmax(np.abs(a - b)) / np.nanmax(np.abs(b)))
        if np.array_equal(np.isnan(a), np.isnan(b))
        else np.inf
        for a, b in zip(sample, exact)
    )


def measure(
    cases: Sequence[Case], names: Sequence[str], libraries: Mapping[str, Library]
) -> Iterator[dict[str, Any]]:
    """For each case, every library's median seconds and error, or why it failed."""
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    # Else glibc returns freed results to the system now and then, and luck decides who pays.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with ExitStack() as stack:
        ask = {name: stack.enter_context(_process(libraries[name])) for name in (REFERENCE, *names)}
        for case in cases:
            exact = ask[REFERENCE](case)
            samples = {name: ask[name](case) for name in names}
            able = [name for name in names if isinstance(samples[name], list)]
            rounds = [{name: ask[name](None) for name in able}]
            # A library that is far behind cannot become the fastest peer, so one round will do.
            close = [name for name in able if rounds[0][name] < 0.02 + 4 * min(rounds[0].values())]
            rounds += [{name: ask[name](None) for name in close} for _ in range(ROUNDS - 1)]
            yield {
                "seconds": {
                    name: statistics.median(each[name] for each in rounds if name in each)
                    for name in able
                },
                "error": {
                    name: error_of(samples[name], exact) for name in able if name not in LIMITS
                },
                "failed": {name: why for name, why in samples.items() if isinstance(why, str)},
            }
