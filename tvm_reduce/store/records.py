"""Tuning logs: one JSON record per line, only ever appended to."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ..cpu import Cpu
from ..kernel import Decisions
from . import folders

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "tuning_logs"
FILE_NAME, TRIALS_NAME = "records.jsonl", "trials.jsonl"
"""Shipped winners, which every process reads, and shipped trials, which only a tune does."""


@dataclass(frozen=True)
class Record:
    """A `trial` is one measurement; a `winner` is what calls use, until a later one follows."""

    kind: str
    task: str
    call: str  # the signature of a workload's call, or "" for any shape
    fingerprint: str
    decisions: Decisions
    seconds: float | None  # None if the candidate failed
    default_seconds: float | None = None
    traits: dict[str, float] | None = None  # of a trial's op and CPU
    timings: list[list[float]] | None = None  # for each shape: its sizes, then time over default

    def line(self) -> str:
        fields = {"format": FORMAT, **asdict(self)}
        known = {name: own for name, own in fields.items() if own or name not in _OPTIONAL}
        return json.dumps(known) + "\n"


_OPTIONAL = ("traits", "timings")


def user_log(cpu: Cpu) -> Path:
    return folders.trusted("tuning") / f"{cpu.name}.jsonl"


def shipped_logs(cpu: Cpu) -> list[Path]:
    """This CPU's records, and then those of the generic target that it can run."""
    return [SHIPPED / name / FILE_NAME for name in dict.fromkeys((cpu.name, cpu.level))]


def read(path: Path, kind: str) -> Iterator[Record]:
    """The records of one kind. Lines that are cut off, or in a later format, are passed over."""
    marker = f'"{kind}"'.encode()
    for line in path.read_bytes().splitlines() if os.path.isfile(path) else ():
        if marker in line:
            try:
                fields = json.loads(line)
                record = Record(
                    **{name: fields[name] for name in fields.keys() & Record.__dataclass_fields__}
                )
            except ValueError, AttributeError, TypeError:
                continue
            if (
                fields.get("format") == FORMAT
                and record.kind == kind
                and isinstance(record.decisions, dict)
            ):
                yield record


def append(cpu: Cpu, records: Iterable[Record]) -> None:
    from filelock import FileLock

    folders.private("tuning")
    path = user_log(cpu)
    with folders.writing(), FileLock(path.with_suffix(".lock")), open(path, "a+b") as log:
        # A crash may have left half a line, which must not swallow the next record.
        torn = log.tell() and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n"
        log.write(("\n" * torn + "".join(record.line() for record in records)).encode())
        log.flush()
        os.fsync(log.fileno())
