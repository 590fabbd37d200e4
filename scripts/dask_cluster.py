"""On two local workers of 1 GB each: a 20 GB variance, and speed against Dask's own."""

import os
import signal
import time
import timeit
from statistics import median

import dask.array as da
import numpy as np
from bench.report import table
from dask.distributed import Client, LocalCluster, wait

import tvm_reduce as tr

BLOCK, BLOCKS = 6_250_000, 400


def ramp(block_id: tuple[int]) -> np.ndarray:
    return np.arange(BLOCK * block_id[0], BLOCK * (block_id[0] + 1), dtype="float64")


def main() -> None:
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "1GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        rows = []
        x = (
            da.random.default_rng(0)
            .standard_normal((100_000, 1000), dtype="float32", chunks=(12_500, 1000))
            .persist()
        )
        wait(x)
        for name in ("var", "nanvar"):
            for axis in (None, 0, 1):
                calls = [
                    lambda m=module, n=name, a=axis: getattr(m, n)(x, a).compute()
                    for module in (tr, da)
                ]
                rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(8)]
                ours, theirs = (median(own[1:]) * 1e3 for own in zip(*rounds))
                rows.append(
                    (
                        f"{name}, axis={axis}",
                        f"{ours:.0f}",
                        f"{theirs:.0f}",
                        f"{theirs / ours:.1f}x",
                    )
                )
        print(table(("Call", "Ours (ms)", "Dask (ms)", "Speed-up"), rows))
        client.cancel(x)

        large = da.map_blocks(ramp, chunks=((BLOCK,) * BLOCKS,), meta=np.empty(0))
        for kill in (False, True):
            victim, start = min(client.run(os.getpid).values()), time.perf_counter()
            future = client.compute(tr.var(large))
            if kill:
                time.sleep(1)
                assert not future.done()
                os.kill(victim, signal.SIGKILL)
            error = abs(future.result() / ((large.size**2 - 1) / 12) - 1)
            print(
                f"{large.nbytes / 1e9:.0f} GB, worker killed: {kill}; "
                f"{time.perf_counter() - start:.1f} s, relative error {error:.0e}"
            )
            client.cancel(future)


if __name__ == "__main__":
    main()
