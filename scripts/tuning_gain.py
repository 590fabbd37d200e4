"""What tuning gains over the default decisions, timed in turns.

Set TVM_REDUCE_TARGET to measure a generic target.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import numpy as np
import typer
from bench.cases import forward_cases, inputs
from bench.libraries import ours_on_numpy
from bench.report import table
from bench.timing import seconds_per_call

import tvm_reduce as tr
from tvm_reduce.runtime import compiled
from tvm_reduce.runtime.loading import Loader
from tvm_reduce.store.settings import Settings, target_cpu

app = typer.Typer(help=__doc__, add_completion=False)


def libraries() -> list[compiled.Library]:
    """With the default decisions, and with those of the logs."""
    default, tuned = Settings(target_cpu()), Settings(target_cpu())
    default.winners = {}
    return [compiled.Library(Loader(each)) for each in (default, tuned)]


def gain(call: Callable[[], object], pair: list[compiled.Library], rounds: int) -> float:
    def seconds(library: compiled.Library) -> float:
        compiled.use(library)
        call()
        return seconds_per_call(call, 0.004)

    return median(seconds(pair[0]) / seconds(pair[1]) for _ in range(rounds))


def summary(gains: dict[str, float]) -> str:
    worst, slower = (
        min(gains, key=gains.__getitem__),
        sum(each < 1 / 1.05 for each in gains.values()),
    )
    return (
        f"{len(gains)} cases: {geometric_mean(gains.values()):.3f}x; {slower} over 5% slower; "
        f"best {max(gains.values()):.2f}x; worst {gains[worst]:.2f}x ({worst})"
    )


@app.command()
def unseen(seed: int = 0, verbose: bool = False) -> None:
    """The records in use, on the benchmark's shapes in cache, which no tune has seen."""
    pair, gains = libraries(), {}
    for case in forward_cases(seed):
        if case.size_class in ("small", "cache"):
            gains[str(case)] = gain(ours_on_numpy(case, inputs(case)), pair, 11)
            if verbose:
                print(f"{gains[str(case)]:.2f}x {case}")
    print(summary(gains))


def awkward_calls(seed: int) -> dict[str, Callable[[], object]]:
    """Shapes just past where the planner changes its mind, or that fill vectors badly."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    layouts = [
        (tr.var, (rng.randint(3000, 9000), rng.randint(13, 19)), 1),
        (tr.softmax, (rng.randint(1500, 4000), rng.randint(17, 23)), 1),
        (tr.mean, (rng.randint(100, 400), rng.randint(30, 70), rng.randint(3, 5)), 1),
        (tr.layer_norm, (rng.randint(100, 300), rng.randint(257, 270)), 1),
        (tr.std, (rng.randint(12, 28), rng.randint(50, 130), rng.randint(33, 49)), (0, 2)),
        (tr.vector_norm, (rng.randint(300, 900), rng.randint(129, 140)), 0),
    ]
    return {
        f"{function.__name__} {shape} axis={axis}": partial(
            function, data.standard_normal(shape, "float32"), axis=axis
        )
        for function, shape, axis in layouts
    }


@app.command()
def workload(seed: int = 0, minutes: float = 2, store: str = "") -> None:
    """A tune on a recorded program of six awkward shapes, in a new store unless one is named."""
    calls = awkward_calls(seed)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVM_REDUCE_CACHE"] = store or folder
        with tr.record(f"{folder}/workload.json"):
            for call in calls.values():
                call()
        command = ["tune", "--workload", f"{folder}/workload.json", "--minutes", str(minutes)]
        subprocess.run(
            [sys.executable, "-m", "tvm_reduce", *command], check=True, stdout=sys.stderr
        )
        pair = libraries()
        gains = {name: gain(call, pair, 21) for name, call in calls.items()}
    print(table(("Call", "Gain"), [(name, f"{each:.2f}x") for name, each in gains.items()]))
    print(summary(gains))


if __name__ == "__main__":
    app()
