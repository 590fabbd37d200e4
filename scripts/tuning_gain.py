"""Default, tuned and workload-tuned times, on the benchmark's shapes.

"Tuned" means the shipped records, which never saw these shapes. Set TVM_REDUCE_TARGET to
measure a generic target.
"""

import os
import subprocess
import sys
import tempfile
from statistics import geometric_mean, median

import typer
from bench.cases import CORE, forward_cases, inputs
from bench.libraries import ours_on_numpy
from bench.report import table
from bench.timing import seconds_per_call

import tvm_reduce as tr
from tvm_reduce.store import settings


def main(seed: int = 0, minutes: float = 3) -> None:
    cases = [each for each in forward_cases(seed) if each.op in CORE and each.size_class != "tiny"]
    with tempfile.TemporaryDirectory() as store:
        os.environ["TVM_REDUCE_CACHE"] = store
        default, tuned = (settings.Settings(settings.target_cpu()) for _ in range(2))
        default.winners, default.limits = {}, settings.Limits()
        with tr.record(f"{store}/workload.json"):
            for case in cases:  # Each takes about the same share of the program's time.
                call = ours_on_numpy(case, inputs(case))
                for _ in range(1 + 10**9 // case.nbytes):
                    call()
        command = ["tune", "--workload", f"{store}/workload.json", "--minutes", str(minutes)]
        subprocess.run(
            [sys.executable, "-m", "tvm_reduce", *command], check=True, stdout=sys.stderr
        )
        variants = default, tuned, settings.Settings(settings.target_cpu())

        def seconds(call, own) -> float:
            settings.use(own)
            call()
            return seconds_per_call(call, 0.02)

        times = {}
        for case in cases:
            call = ours_on_numpy(case, inputs(case))
            rounds = [[seconds(call, own) for own in variants] for _ in range(7)]
            times[case] = [median(own) for own in zip(*rounds)]
    rows = []
    for name in (*dict.fromkeys(CORE.values()), "all"):
        own = [each for case, each in times.items() if name in (CORE[case.op], "all")]
        gains = [[each[0] / each[column] for each in own] for column in (1, 2)]
        means = (f"{geometric_mean(column) * 1e6:.0f}" for column in zip(*own))
        rows.append(
            (
                name,
                len(own),
                *means,
                *(f"{geometric_mean(each):.2f}x ({min(each):.2f}x)" for each in gains),
            )
        )
    print(
        table(
            (
                "Kernel",
                "Cases",
                "Default (us)",
                "Tuned (us)",
                "Workload (us)",
                "Tuned gain (worst)",
                "Workload gain (worst)",
            ),
            rows,
        )
    )


if __name__ == "__main__":
    typer.run(main)
