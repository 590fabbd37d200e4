"""Whole programs on data with masks and gaps, each in a new process, against the usual tool."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import netCDF4
import numpy as np
from bench.report import table

GRID = (360, 720)
COLUMNS, BATCH_ROWS = 100, 10_000

OCEAN = """
import numpy as np
import xarray as xr
{imports}

sst = xr.open_dataset("ocean.nc", chunks={chunks})["sst"]
area = np.cos(np.deg2rad(sst["lat"]))
over = ("lat", "lon")
result = xr.Dataset(dict(mean={mean}, std={std})).compute()
np.save("result.npy", [result["mean"], result["std"]])
"""
OUR_OCEAN = {
    "imports": "import tvm_reduce.xarray",
    "mean": "sst.tr.mean(over, weights=area)",
    "std": "sst.tr.std(over, weights=area)",
}
USUAL_OCEAN = {
    "imports": "",
    "mean": "sst.weighted(area).mean(over)",
    "std": "sst.weighted(area).std(over)",
}
OUR_SCALER = f"""
import numpy as np
import tvm_reduce as tr

rows = np.load("table.npy", mmap_mode="r")
moments = tr.Moments(0, skipna=True)
for start in range(0, len(rows), {BATCH_ROWS}):
    moments.update(rows[start : start + {BATCH_ROWS}])
np.save("result.npy", [moments.mean(), moments.std()])
"""
USUAL_SCALER = f"""
import numpy as np
from sklearn.preprocessing import StandardScaler

rows = np.load("table.npy", mmap_mode="r")
scaler = StandardScaler()
for start in range(0, len(rows), {BATCH_ROWS}):
    scaler.partial_fit(rows[start : start + {BATCH_ROWS}])
np.save("result.npy", [scaler.mean_, scaler.scale_])
"""
PROGRAMS = [
    *(
        (
            f"Area-weighted mean and deviation, {arrays}",
            "xarray's `weighted`",
            OCEAN.format(chunks=chunks, **OUR_OCEAN),
            OCEAN.format(chunks=chunks, **USUAL_OCEAN),
        )
        for arrays, chunks in (("NumPy", None), ("Dask", {"time": 24}))
    ),
    ("Streaming scaler", "scikit-learn's `StandardScaler`", OUR_SCALER, USUAL_SCALER),
]


def write_ocean(path: Path, size: int) -> None:
    """Sea temperatures in kelvin. A third of the map is land, stored as fill values."""
    random = np.random.default_rng(0)
    lat, lon = np.linspace(-89.75, 89.75, GRID[0]), np.linspace(0.25, 359.75, GRID[1])
    north, east = np.deg2rad(lat)[:, None], np.deg2rad(lon)
    land = np.sin(3 * east) * np.cos(2 * north) + 0.4 * np.sin(5 * north + east) > 0.28
    steps = max(1, size // (4 * land.size))
    with netCDF4.Dataset(path, "w") as file:
        for name, values in (("time", np.arange(steps)), ("lat", lat), ("lon", lon)):
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,))[:] = values
        file["time"].units = "days since 2000-01-01"
        sst = file.createVariable("sst", "f4", ("time", "lat", "lon"), fill_value=1e20)
        for step in range(steps):
            season = 3 * np.sin(north) * np.sin(2 * np.pi * step / 365)
            field = 272 + 29 * np.cos(north) ** 2 + season + random.standard_normal(GRID, "f4")
            sst[step] = np.ma.array(field, mask=land)


def write_table(path: Path, size: int) -> None:
    """Each column has its own mean and spread, and one value in twenty is missing."""
    random = np.random.default_rng(1)
    rows = random.standard_normal((max(2, size // (4 * COLUMNS)), COLUMNS), "f4")
    rows *= random.uniform(0.1, 10, COLUMNS)
    rows += random.uniform(10, 100, COLUMNS)
    rows[random.integers(20, size=rows.shape, dtype="u1") == 0] = np.nan
    np.save(path, rows)


def run(program: str, folder: Path) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    return time.perf_counter() - start, np.load(folder / "result.npy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=400, help="the size of each file")
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder, size = Path(name), int(options.megabytes * 1e6)
        write_ocean(folder / "ocean.nc", size)
        write_table(folder / "table.npy", size)
        for task, tool, *programs in PROGRAMS:
            # This first run also fills the store and the file cache.
            found, expected = (run(program, folder)[1] for program in programs)
            np.testing.assert_allclose(found, expected, rtol=1e-5, equal_nan=False)
            rounds = [[run(each, folder)[0] for each in programs] for _ in range(options.rounds)]
            ours, theirs = np.min(rounds, axis=0)
            difference = np.abs(found / expected - 1).max()
            times = f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x"
            rows.append((task, tool, *times, f"{difference:.0e}"))
    heads = ("Program", "Usual tool", "Ours (s)", "Theirs (s)", "Speed-up", "Largest difference")
    print(table(heads, rows))


if __name__ == "__main__":
    main()
