"""The benchmark's tables and chart."""

import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from rich.console import Console
from rich.progress import track

from tvm_reduce.cpu import host

from .cases import ALL_OPS, CORE, SIZE_CLASSES, Case
from .libraries import LIMITS, OURS, PEERS, Library
from .timing import measure

EAGER = ("NumPy", "PyTorch")
PACKAGES = (
    "numpy",
    "scipy",
    "torch",
    "onnxruntime",
    "jax",
    "numbagg",
    "bottleneck",
    "openvino",
    "numkong",
)
TOLERANCE = {
    "float32": 1e-5,
    "float64": 1e-12,
    "uint8": 1e-12,
    "float16": 2**-10,
    "bfloat16": 2**-7,
}


@dataclass
class Result:
    case: Case
    seconds: dict[str, float]
    error: dict[str, float]
    failed: dict[str, str]

    @property
    def own(self) -> str:
        return "ours (tensors)" if self.case.backward else "ours"

    @property
    def is_right(self) -> bool:
        errors = (self.error.get(name, 0) for name in OURS)
        return max(errors) <= TOLERANCE[self.case.dtype] and not set(self.failed) & set(OURS)

    def fastest(self, among: Iterable[str] = PEERS) -> str | None:
        return min(
            (name for name in among if name in self.seconds), key=self.seconds.get, default=None
        )

    def speed_up(self, among: Iterable[str] = PEERS, own: str = "") -> float | None:
        peer = self.fastest(among)
        return peer and self.seconds[peer] / self.seconds[own or self.own]

    @property
    def share_of_limit(self) -> float | None:
        return self.speed_up(LIMITS)


def timed(
    cases: Sequence[Case], names: Sequence[str], libraries: Mapping[str, Library]
) -> list[Result]:
    measured = measure(cases, names, libraries)
    shown = track(measured, "timing", len(cases), console=Console(stderr=True), auto_refresh=False)
    return [Result(case, **found) for found, case in zip(shown, cases)]


def machine(packages: Iterable[str]) -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = f"{host().name} ({host().level}), {os.cpu_count()} cores"
    return f"CPU {cpu}; Python {platform.python_version()}, {versions}."


def failures(results: Iterable[Result]) -> str:
    return "\n".join(
        f"- {name} failed on {each.case}: {why}"
        for each in results
        for name, why in each.failed.items()
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _summary(results: Sequence[Result]) -> str:
    forward = [each for each in results if not each.case.backward]
    core = [each for each in forward if each.case.op in CORE]

    def where(keep: Callable[[Case], bool], pool: Sequence[Result] = forward) -> list[Result]:
        return [each for each in pool if keep(each.case)]

    groups = [
        ("all", "fastest peer", forward, PEERS, ""),
        ("all, called on tensors", "fastest peer", forward, PEERS, "ours (tensors)"),
        *(
            (size, "fastest peer", where(lambda c, s=size: c.size_class == s), PEERS, "")
            for size in SIZE_CLASSES
        ),
        *(
            (name, "fastest peer", where(lambda c, n=name: CORE[c.op] == n, core), PEERS, "")
            for name in dict.fromkeys(CORE.values())
        ),
        ("all", "NumPy, PyTorch", forward, EAGER, ""),
        ("core kernels", "NumPy, PyTorch", core, EAGER, ""),
        (
            "other ops",
            "NumPy, PyTorch, numbagg",
            where(lambda c: c.op not in CORE),
            (*EAGER, "numbagg"),
            "",
        ),
        ("all, called on tensors", "PyTorch", forward, ["PyTorch"], "ours (tensors)"),
        ("forward and backward", "PyTorch", where(lambda c: c.backward, results), ["PyTorch"], ""),
    ]
    rows = []
    for name, against, members, among, own in groups:
        if ratios := [ratio for each in members if (ratio := each.speed_up(among, own))]:
            behind = sum(ratio < 0.9 for ratio in ratios)
            rows.append(
                (
                    name,
                    against,
                    len(ratios),
                    f"{geometric_mean(ratios):.2f}x",
                    f"{min(ratios):.2f}x",
                    behind,
                )
            )
    return table(("Cases", "Against", "Count", "Geometric mean", "Worst", "Below 0.9x"), rows)


def _row(result: Result) -> list[object]:
    times = [
        f"{result.seconds[name] * 1e6:,.1f}" if name in result.seconds else "" for name in OURS
    ]
    peer, ratio, share = result.fastest(), result.speed_up(), result.share_of_limit
    against = [peer, f"{result.seconds[peer] * 1e6:,.1f}", f"{ratio:.2f}x"] if peer else [""] * 3
    errors = (
        f"{result.error[name]:.0e}" if name in result.error else "" for name in (result.own, peer)
    )
    return [result.case, *times, *against, f"{share:.0%}" if share else "", *errors]


def markdown(results: Sequence[Result], command: str) -> str:
    header = (
        "Case",
        "Arrays (us)",
        "Tensors (us)",
        "`out=` (us)",
        "Fastest peer",
        "Its time (us)",
        "Speed-up",
        "Share of limit",
        "Our error",
        "Its error",
    )
    parts = (
        "# Every benchmark case",
        f"Written by `{command}`. [speed.md](speed.md) has the method.",
        machine(PACKAGES),
        _summary(results),
        table(header, map(_row, results)),
        failures(results),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    forward = [each for each in results if not each.case.backward and each.speed_up()]
    by_op = {op: [each for each in forward if each.case.op == op] for op in ALL_OPS}
    means = {
        op: geometric_mean(each.speed_up() for each in own) for op, own in by_op.items() if own
    }
    ops = sorted(means, key=means.get)
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(ops, [means[op] - 1 for op in ops], left=1, color="#b9d3ea", label="geometric mean")
    for size, label, marker, colour in (
        ("tiny", "under 16 KiB", "x", "#8a8a8a"),
        ("small", "under 1 MiB", "^", "#2e8b57"),
        ("cache", "in cache", "o", "#1f5f99"),
        ("memory", "out of cache", "s", "#d9731a"),
    ):
        points = [
            (each.speed_up(), ops.index(each.case.op))
            for each in forward
            if each.case.size_class == size
        ]
        axes.scatter(
            *zip(*points) if points else ([], []),
            s=16,
            marker=marker,
            color=colour,
            label=label,
            zorder=3,
        )
    ticks = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
    axes.set(
        xscale="log", xlabel="speed-up over the fastest peer of each case", ylim=(-1, len(ops))
    )
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
