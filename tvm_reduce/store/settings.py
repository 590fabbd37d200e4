"""What this process builds for, and which decisions it uses."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..cpu import LEVELS, Cpu, host
from ..kernel import Decisions, Task, planner_task
from ..ops.stages import Stage
from ..schedules.space import PATTERN_NAMES, SIZES, defaults, fingerprint, permits
from . import records
from .bundle import Bundle, open_bundle, open_installed
from .limits import limits_for


class Choice(NamedTuple):
    decisions: Decisions
    source: str  # "user", "shipped", "bundle" or "default"
    stale: bool  # whether a record that would have come first was passed over


def is_current(record: records.Record, task: Task) -> bool:
    return record.fingerprint == fingerprint(task, record.call) and permits(task, record.decisions)


class Settings:
    def __init__(
        self, cpu: Cpu, bundle: Bundle | None = None, installed: Bundle | None = None
    ) -> None:
        self.cpu, self.bundle = cpu, bundle
        self.installed: Settings | None = installed and Settings(installed.cpu, installed)
        """Those of the kernels' wheel."""
        self.limits = limits_for(cpu)
        self.winners: dict[tuple[str, str], list[tuple[str, records.Record]]] = {}
        """By task and call, each with its source, starting with the one that counts most."""
        if bundle:
            logs = [("bundle", bundle.log)]
        else:
            shipped = [("shipped", path) for path in records.shipped_logs(cpu)]
            logs = [("user", records.user_log(cpu)), *shipped]
        for source, path in reversed(logs):
            for record in records.read(path, "winner"):
                self.add_winner(record, source)

    def add_winner(self, record: records.Record, source: str = "user") -> None:
        self.winners.setdefault((record.task, record.call), []).insert(0, (source, record))

    def tuned_calls(self, stage: Stage) -> list[str]:
        """Those that a workload's tune has records for."""
        calls = dict.fromkeys(call for _, call in self.winners if stage.part == "whole")
        start = [stage.op.name, stage.dtype]
        return [call for call in calls if call.split()[:2] == start and call.split()[2:]]

    def user_has_tuned(self, stage: Stage, call: str) -> bool:
        """Whether a record of the user's own decides for one of the stage's kernels."""
        tasks = [Task(stage.family, pattern, size) for pattern in PATTERN_NAMES for size in SIZES]
        tasks.append(planner_task(stage.family))
        recorded = (
            task for task in tasks if {(str(task), ""), (str(task), call)} & self.winners.keys()
        )
        return any(self.choice(task, call).source == "user" for task in recorded)

    def choice(self, task: Task, call: str = "") -> Choice:
        stale = False
        for scope in dict.fromkeys((call, "")):
            for source, record in self.winners.get((str(task), scope), ()):
                if is_current(record, task):
                    return Choice(record.decisions, source, stale)
                stale = True
        return Choice(defaults(task), "default", stale)


def target_cpu() -> Cpu:
    """The host, or the generic level to which TVM_REDUCE_TARGET holds it."""
    name = os.environ.get("TVM_REDUCE_TARGET")
    if not name:
        return host()
    runnable = [level for level, flags in LEVELS.items() if host().flags >= flags]
    if name not in runnable:
        raise ValueError(
            f"TVM_REDUCE_TARGET is {name!r}, but this CPU can run only: {', '.join(runnable)}"
        )
    return Cpu(name, LEVELS[name])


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
