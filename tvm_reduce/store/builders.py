"""Build many kernels at once, with a worker on each core."""

import os
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from . import worker
from .files import is_intact
from .libraries import library_folder, require_compiler
from .names import library_name

Wanted = dict[str, tuple[Kernel | Copy, Decisions]]
"""What to build, by file name."""


def wanted(
    kernels: Iterable[tuple[Kernel | Copy, Decisions]],
    name_of: Callable[[Kernel | Copy, Decisions], str] = library_name,
) -> Wanted:
    return {name_of(*each): each for each in kernels}


class Builders:
    """The workers stay until `stop`, as each takes seconds to start."""

    def __init__(self) -> None:
        self._workers = [worker.Worker() for _ in os.sched_getaffinity(0)]

    def build(
        self, libraries: Wanted, cpu: Cpu, advance: Callable[[], None] = lambda: None
    ) -> Path:
        """Those that are missing or damaged. Returns their folder."""
        folder = library_folder(cpu)
        idle: queue.LifoQueue[worker.Worker] = queue.LifoQueue()  # So that few need to start.
        for each in self._workers:
            idle.put(each)

        def build(name: str) -> None:
            if not is_intact(folder / name):
                own = idle.get()
                try:
                    require_compiler(cpu)
                    worker.build(folder / name, *libraries[name], cpu, own)
                finally:
                    idle.put(own)

        pool = ThreadPoolExecutor(len(self._workers))
        try:
            for _ in pool.map(build, libraries):
                advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return folder

    def stop(self) -> None:
        for each in self._workers:
            each.stop()
