"""Build many libraries at once, and pack them into a bundle."""

import json
import os
import queue
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from ..store import bundle, records, settings, worker
from ..store.files import is_intact, write_whole
from ..store.libraries import library_folder
from ..store.names import library_name
from ..store.settings import Settings
from ..tuning.cases import Case

Wanted = dict[str, tuple[Kernel | Copy, Decisions]]
"""What to build, by file name."""


def wanted(kernels: Iterable[tuple[Kernel | Copy, Decisions]]) -> Wanted:
    return {library_name(*each): each for each in kernels}


def kernels_of(cases: Iterable[Case], own: Settings) -> Iterator[tuple[Kernel | Copy, Decisions]]:
    """Just what these calls run."""
    settings.use(own)
    for case in cases:
        for kernel, decisions, *_ in case.plan().launches:
            yield kernel, decisions
            if isinstance(kernel, Kernel) and kernel.fixed and kernel.length:
                # Its presence tells the planner to use short rows.
                yield kernel._replace(fixed=()), decisions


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


def check_bundle_folder(output: Path) -> None:
    """Before the work, not after it."""
    output.mkdir(parents=True, exist_ok=True)
    if not os.access(output, os.W_OK):
        raise PermissionError(f"cannot write a bundle to {output}")
    if (output / bundle.MANIFEST).exists():
        bundle.read_manifest(output)


def pack(names: Sequence[str], source: Path, own: Settings, output: Path) -> None:
    """Add or replace one target. Until the new manifest is in place, the old bundle stays whole."""
    cpu = own.cpu
    folder = output / f"{cpu.name}-{secrets.token_hex(4)}"
    with FileLock(output / ".lock"):
        targets = bundle.read_manifest(output) if (output / bundle.MANIFEST).exists() else {}
        replaced = targets.get(cpu.name)
        try:
            folder.mkdir()
            for name in names:
                shutil.copyfile(source / name, folder / name)
            # Read back from last to first, so the record that a call would use goes last.
            winners = (record for ranked in own.winners.values() for _, record in reversed(ranked))
            (folder / records.FILE_NAME).write_text("".join(record.line() for record in winners))
            targets[cpu.name] = {
                "folder": folder.name,
                "flags": sorted(cpu.flags),
                "runtime": bundle.runtime_version(),
                "files": {path.name: bundle.checksum(path) for path in sorted(folder.iterdir())},
            }
            manifest = json.dumps({"format": bundle.FORMAT, "targets": targets}, indent=1)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        write_whole(output / bundle.MANIFEST, manifest.encode())
        if replaced:
            shutil.rmtree(output / replaced["folder"], ignore_errors=True)
