"""What this process builds for, and which decisions it uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..cpu import LEVELS, Cpu, host
from ..kernel import Decisions, Kernel, Task
from ..ops.stages import Stage
from ..schedules.space import PATTERN_NAMES, SIZES, defaults, fingerprint, permits
from . import records
from .bundle import Bundle, open_bundle, open_installed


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
    def __init__(
        self, cpu: Cpu, bundle: Bundle | None = None, installed: Bundle | None = None
    ) -> None:
        self.cpu, self.bundle = cpu, bundle
        self.installed: Settings | None = installed and Settings(installed.cpu, installed)
        """Those of the kernels' wheel."""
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

    def tuned_calls(self, stage: Stage) -> list[str]:
        """Those that a workload's tune has records for."""
        calls = dict.fromkeys(call for _, call in self.winners if stage.part == "whole")
        start = [stage.op.name, stage.dtype]
        return [call for call in calls if call.split()[:2] == start and call.split()[2:]]

    def user_has_tuned(self, stage: Stage, call: str) -> bool:
        """Whether a record of the user's own decides for one of the stage's kernels."""
        tasks = (Kernel(stage, pattern, size).task for pattern in PATTERN_NAMES for size in SIZES)
        recorded = (
            task for task in tasks if {(str(task), ""), (str(task), call)} & self.winners.keys()
        )
        return any(self.choice(task, call).source == "user" for task in recorded)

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
        if folder := os.environ.get("TVM_REDUCE_BUNDLE"):
            load(folder)
        else:
            cpu = target_cpu()
            use(Settings(cpu, installed=open_installed(None if cpu.is_host else cpu.name)))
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
    opened = open_bundle(Path(bundle))
    use(Settings(opened.cpu, opened))
