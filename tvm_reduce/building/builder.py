"""Build many kernels at once."""

import os
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from ..store import settings, worker
from ..store.files import is_intact
from ..store.libraries import library_folder, require_compiler
from ..store.names import library_name
from ..store.settings import Settings
from ..tuning.cases import Case

Wanted = dict[str, tuple[Kernel | Copy, Decisions]]
"""What to build, by file name."""


def wanted(
    kernels: Iterable[tuple[Kernel | Copy, Decisions]],
    name_of: Callable[[Kernel | Copy, Decisions], str] = library_name,
) -> Wanted:
    return {name_of(*each): each for each in kernels}


def kernels_of(cases: Iterable[Case], own: Settings) -> Iterator[tuple[Kernel | Copy, Decisions]]:
    """Just what these calls run."""
    settings.use(own)
    for case in cases:
        for kernel, decisions, *_ in case.plan().launches:
            yield kernel, decisions


def build_into_store(libraries: Wanted, cpu: Cpu, advance: Callable[[], None]) -> Path:
    """Build those that are missing or damaged, on all cores. Returns their folder."""
    folder, cores = library_folder(cpu), len(os.sched_getaffinity(0))
    idle: queue.SimpleQueue[worker.Worker] = queue.SimpleQueue()
    for _ in range(cores):
        idle.put(worker.Worker())

    def build(name: str) -> None:
        if not is_intact(folder / name):
            own = idle.get()
            try:
                require_compiler()
                worker.build(folder / name, *libraries[name], cpu, own)
            finally:
                idle.put(own)

    pool = ThreadPoolExecutor(cores)
    try:
        for _ in pool.map(build, libraries):
            advance()
    finally:
        pool.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().stop()
    return folder
