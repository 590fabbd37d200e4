"""What this process builds for, and which decisions it uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..cpu import LEVELS, Cpu, host
from ..kernel import Decisions, Kernel, Task
from ..schedules.space import defaults, fingerprint, permits
from . import records
from .bundle import Bundle
from .names import library_name


class Limits(NamedTuple):
    """The planner's sizes. runtime/planner/structs.pxd says what each means."""

    cores: int = os.cpu_count() or 1
    thread_work: int = 400_000
    cache_bytes: int = 32 << 20
    second_pass_bytes: int = 512 << 10
    part_bytes: int = 1 << 20
    smallest_part_bytes: int = 8 << 10
    most_striped_bytes: int = 7 << 20
    piece_bytes: int = 128 << 10
    shortest_run: int = 256
    spare_bytes: int = 768 << 10
    float64_blocks: int = 256
    longest_span: int = 2**31 - 1


class Choice(NamedTuple):
    decisions: Decisions
    source: str  # "user", "shipped", "bundle" or "default"
    stale: bool  # whether a record that would have come first was passed over


class Settings:
    def __init__(self, cpu: Cpu, bundle: Bundle | None = None) -> None:
        self.cpu, self.bundle = cpu, bundle
        logs = (
            {"bundle": bundle.log}
            if bundle
            else {"user": records.user_log(cpu), "shipped": records.shipped_log(cpu)}
        )
        self.winners: dict[tuple[str, str], list[tuple[str, records.Record]]] = {}
        for source, path in logs.items():
            for record in reversed(list(records.read(path, "winner"))):
                self.winners.setdefault((record.task, record.call), []).append((source, record))
        measured = (
            record.decisions.get("work")
            for _, record in self.winners.get((records.THREADS, ""), ())
        )
        usable = (work for work in measured if isinstance(work, int) and 0 < work < 2**63)
        self.limits = Limits(thread_work=next(usable, Limits().thread_work))

    def tuned_shapes(self, op: str, dtype: str) -> frozenset[tuple[int, ...]]:
        """Of the calls that a workload's tune has records for."""
        calls = (call.split() for _, call in self.winners if call)
        shapes = (words[2].split("x") for words in calls if words[:2] == [op, dtype] and words[2:])
        return frozenset(tuple(int(size) for size in shape if size.isdecimal()) for shape in shapes)

    def has_tuned(self, call: str) -> bool:
        return any(call == own for _, own in self.winners)

    def offers(self, kernel: Kernel, decisions: Decisions) -> bool:
        """A bundle's users may have no compiler, so with one, optional kernels are not built."""
        return not self.bundle or library_name(kernel, decisions) in self.bundle.files

    def choice(self, task: Task, call: str = "") -> Choice:
        stale = False
        for scope in dict.fromkeys((call, "")):
            for source, record in self.winners.get((str(task), scope), ()):
                if record.fingerprint == fingerprint(task, scope) and permits(
                    task, record.decisions
                ):
                    return Choice(record.decisions, source, stale)
                stale = True
        return Choice(defaults(task), "default", stale)


def target_cpu() -> Cpu:
    """The host, or the generic level to which TVM_REDUCE_TARGET holds it."""
    name = os.environ.get("TVM_REDUCE_TARGET")
    if not name:
        return host()
    if name not in LEVELS or not host().flags >= set(LEVELS[name]):
        runnable = ", ".join(level for level, flags in LEVELS.items() if host().flags >= set(flags))
        raise ValueError(f"TVM_REDUCE_TARGET is {name!r}, but this CPU can run only: {runnable}")
    return Cpu(name, frozenset(LEVELS[name]))


_current: Settings | None = None
on_change: list[Callable[[], None]] = []
"""Called when the settings change, to drop whatever was planned under the old ones."""


def current() -> Settings:
    if _current is None:
        folder = os.environ.get("TVM_REDUCE_BUNDLE")
        load(folder) if folder else use(Settings(target_cpu()))
    assert _current
    return _current


def use(settings: Settings | None) -> None:
    """None reads the environment and the logs again at the next call."""
    global _current
    _current = settings
    for forget in on_change:
        forget()


def load(bundle: str | os.PathLike[str]) -> None:
    """Take kernels from the bundle in this folder, which `tvm-reduce build --output` wrote."""
    opened = Bundle.open(Path(bundle))
    use(Settings(opened.cpu, opened))
