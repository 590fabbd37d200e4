"""The planner's sizes: derived from the CPU's caches, and moved by tuned decisions."""

import os
from typing import NamedTuple

from ..cpu import Cpu, cache_bytes
from ..kernel import Decisions
from ..schedules.space import IN_PERCENT

_GENERIC_CACHES = (1 << 20, 32 << 20)
"""The second and the last level, for a target that stands for many CPUs."""


class Limits(NamedTuple):
    """runtime/planner/structs.pxd says what each means."""

    cache_bytes: int
    second_pass_bytes: int
    part_bytes: int
    most_striped_bytes: int
    piece_bytes: int
    cores: int = os.cpu_count() or 1
    thread_work: int = 400_000
    smallest_part_bytes: int = 8 << 10
    shortest_run: int = 256
    spare_bytes: int = 768 << 10
    float64_blocks: int = 256
    longest_span: int = 2**31 - 1

    def moved_by(self, decisions: Decisions) -> dict[str, int]:
        scaled = {name: max(2, getattr(self, name) * decisions[name] // 100) for name in IN_PERCENT}
        return self._asdict() | dict(decisions) | scaled


def caches_of(cpu: Cpu) -> tuple[int, int]:
    """Of the second and the last level. Other programs take much of a very large one."""
    sizes = cache_bytes() if cpu.is_host else {}
    # Many Arm servers have a last level that Linux does not show.
    second, last = (sizes.get(level) or usual for level, usual in zip((2, 3), _GENERIC_CACHES))
    return min(max(second, 256 << 10), 2 << 20), min(last, 64 << 20)


def limits_for(cpu: Cpu) -> Limits:
    second, last = caches_of(cpu)
    return Limits(
        cache_bytes=last,
        second_pass_bytes=second // 2,
        part_bytes=second,
        most_striped_bytes=last * 7 // 32,
        piece_bytes=min(second // 8, 128 << 10),  # More would break the promise on memory.
    )
