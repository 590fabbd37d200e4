"""Write exported libraries into a bundle, or into a wheel."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from wheel.wheelfile import WheelFile

from ..cpu import ARCHITECTURES, Cpu
from ..dtypes import ITEMSIZE
from ..ops.declare import OPS, op_named
from ..store import bundle
from ..store.bundle import Bundle
from ..store.files import write_whole
from ..store.settings import Settings
from .catalogue import Pair

_METADATA = """Metadata-Version: 2.1
Name: tvm-reduce-kernels
Version: {version}
Summary: Prebuilt kernels for tvm_reduce, for {targets}
Requires-Dist: apache-tvm-ffi=={runtime}
Requires-Dist: ml_dtypes
Requires-Dist: numpy
Requires-Dist: platformdirs
"""
"""Its requirements are all that calls need, so tvm_reduce can be installed without its own."""
_FIRST_FORMAT_FILE = re.compile(rf"(\w+?)_({'|'.join(ITEMSIZE)})_")


def _targets(folder: Path) -> dict[str, Bundle]:
    return bundle.read_targets(folder) if (folder / bundle.MANIFEST).exists() else {}


def check_folder(output: Path) -> None:
    """Before the work, not after it."""
    output.mkdir(parents=True, exist_ok=True)
    if not os.access(output, os.W_OK):
        raise PermissionError(f"cannot write to {output}")
    _targets(output)


def add_target(output: Path, library: bytes, pairs: Iterable[Pair], own: Settings) -> Path:
    """Add or replace one target, and return its library. Each file is replaced at once."""
    name, built = own.cpu.name, dict[str, list[str]]()
    for op, dtype in dict.fromkeys(pairs):
        built.setdefault(op.name, []).append(dtype)
    entry = {
        "library": f"{name}.so",
        "records": f"{name}.jsonl",
        "flags": sorted(own.cpu.flags),
        "runtime": bundle.runtime_version(),
        "release": version("tvm-reduce"),
        "ops": built,
    }
    # Read back from last to first, so the record that a call would use goes last.
    winners = (record for ranked in own.winners.values() for _, record in reversed(ranked))
    with FileLock(output / ".lock"):
        targets = _targets(output)
        write_whole(output / f"{name}.so", library)
        write_whole(output / f"{name}.jsonl", "".join(each.line() for each in winners).encode())
        entries = {key: each.entry for key, each in targets.items()} | {name: entry}
        manifest = json.dumps({"format": bundle.FORMAT, "targets": entries}, indent=1)
        write_whole(output / bundle.MANIFEST, manifest.encode())
        if name in targets and not targets[name].library:
            shutil.rmtree(targets[name].log.parent, ignore_errors=True)
    return output / f"{name}.so"


def pairs_in(target: Bundle) -> list[Pair]:
    """What it was built for. Format 1 says that only in its file names."""
    if target.library:
        found = [(op, dtype) for op, dtypes in target.entry["ops"].items() for dtype in dtypes]
        return [(op_named(op), dtype) for op, dtype in found]
    names = (_FIRST_FORMAT_FILE.match(name) for name in target.entry["files"])
    known = dict.fromkeys((OPS[name[1]], name[2]) for name in names if name and name[1] in OPS)
    # A kernel may serve an op that leaves its integers to another.
    callers = (
        (op, dtype)
        for own, dtype in known
        for op in OPS.values()
        if dtype in op.dtypes and op.on(dtype) is own
    )
    totals = (
        (op, dtype)
        for own, dtype in known
        for op in OPS.values()
        if op.totals and op.totals[0] is own
    )
    return [(op, dtype) for op, dtype in (*callers, *totals) if op.serves]


def write_wheels(source: Path, cpus: Sequence[Cpu], output: Path) -> Iterator[Path]:
    """Pack these targets of a bundle as the package that tvm_reduce looks for, by architecture."""
    for name, architecture in ARCHITECTURES.items():
        if targets := [cpu.name for cpu in cpus if cpu.architecture is architecture]:
            yield _write_wheel(source, targets, f"py3-none-linux_{name}", output)


def _write_wheel(source: Path, targets: Sequence[str], tag: str, output: Path) -> Path:
    known, release = bundle.read_targets(source), version("tvm-reduce")
    name = f"{bundle.WHEEL_PACKAGE}-{release}"
    manifest = {"format": bundle.FORMAT, "targets": {each: known[each].entry for each in targets}}
    details = {
        "version": release,
        "targets": ", ".join(targets),
        "runtime": version("apache-tvm-ffi"),
    }
    texts = {
        f"{bundle.WHEEL_PACKAGE}/__init__.py": '"""Prebuilt kernels for tvm_reduce."""\n',
        f"{bundle.WHEEL_PACKAGE}/{bundle.MANIFEST}": json.dumps(manifest, indent=1),
        f"{name}.dist-info/METADATA": _METADATA.format(**details),
        f"{name}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}-{tag}.whl")
        with WheelFile(path, "w") as wheel:
            for file in (
                each for target in targets for each in (known[target].library, known[target].log)
            ):
                assert file
                wheel.write(str(file), f"{bundle.WHEEL_PACKAGE}/{file.name}")
            for member, text in texts.items():
                wheel.writestr(member, text)
        write_whole(output / path.name, path.read_bytes())
    return output / path.name
