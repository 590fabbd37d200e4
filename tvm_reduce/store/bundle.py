"""Bundles: an exported library for each target, in a folder that can be moved."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..cpu import Cpu
from . import ffi, records
from .seals import is_sealed, seal_of

FORMAT = 2
MANIFEST = "manifest.json"
WHEEL_PACKAGE = "tvm_reduce_kernels"


class BundleError(RuntimeError):
    """A bundle cannot be used here."""


def runtime_version() -> str:
    """The part of TVM's runtime version within which its ABI is stable."""
    return ".".join(map(str, ffi.version()[:2]))


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name or name in ("", ".."):
        raise ValueError(f"{name!r} is no name of a file in the bundle")
    return folder / name


class Bundle(NamedTuple):
    """One target of a bundle."""

    folder: Path
    cpu: Cpu
    runtime: str
    log: Path
    library: Path | None
    """Format 1 had a folder of kernels instead, which no later release can run."""
    entry: dict[str, Any]
    """As the manifest has it."""
    checksum: int = 0
    """Of the library, once that has been checked."""

    @property
    def upgrade_command(self) -> str:
        import shlex

        return shlex.join(["tvm-reduce", "upgrade", str(self.folder)])

    def check(self) -> Bundle:
        if self.runtime != runtime_version():
            raise BundleError(
                f"{self.folder} was built for the tvm_ffi {self.runtime} runtime, "
                f"but this is {runtime_version()}; run `{self.upgrade_command}`"
            )
        if not self.library:
            return self
        if not is_sealed(self.library):
            raise BundleError(f"{self.library} is missing or damaged; copy or build it again")
        return self._replace(checksum=seal_of(self.library))


def _target(folder: Path, name: str, entry: dict[str, Any]) -> Bundle:
    cpu = Cpu(_inside(folder, name).name, frozenset(entry["flags"]))
    if "folder" in entry:
        log, library = _inside(folder, entry["folder"]) / records.FILE_NAME, None
    else:
        log, library = _inside(folder, entry["records"]), _inside(folder, entry["library"])
    return Bundle(folder, cpu, entry["runtime"], log, library, entry)


def read_targets(folder: Path) -> dict[str, Bundle]:
    folder = folder.expanduser().absolute()
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] not in (1, FORMAT):
            raise BundleError(
                f"{folder} has bundle format {manifest['format']}; upgrade tvm_reduce to read it"
            )
        return {name: _target(folder, name, each) for name, each in manifest["targets"].items()}
    except FileNotFoundError, NotADirectoryError:
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error!r}") from None


def _best(targets: dict[str, Bundle]) -> Bundle | None:
    runnable = (each for each in targets.values() if not each.cpu.lacking)
    return max(
        runnable,
        key=lambda each: (bool(each.library), each.cpu.is_host, len(each.cpu.flags)),
        default=None,
    )


def _why_none_runs(targets: dict[str, Bundle], folder: Path) -> str:
    needs = "; ".join(
        f"{name} needs {', '.join(each.cpu.lacking)}" for name, each in targets.items()
    )
    return f"this CPU lacks instructions for every target in {folder}: {needs}"


def open_bundle(folder: Path) -> Bundle:
    """The best target that the host can run."""
    targets = read_targets(folder)
    if not (best := _best(targets)):
        raise BundleError(_why_none_runs(targets, folder))
    return best.check()


def _wheel_folder() -> Path | None:
    spec = find_spec(WHEEL_PACKAGE)
    return Path(spec.origin).parent if spec and spec.origin else None


def open_installed(only: str | None) -> Bundle | None:
    """The best target of the kernels' wheel, or `only` that one. Another CPU's is passed over."""
    folder = _wheel_folder()
    targets = read_targets(folder) if folder else {}
    best = _best({name: each for name, each in targets.items() if only in (None, name)})
    return best and best.check()


def advice(bundle: Bundle | None) -> str:
    """Why a kernel that was to come ready-made has to be built, where that is not obvious."""
    if bundle and not bundle.library:
        return (
            f"The bundle has format 1, whose kernels are too old to run. On a machine with a "
            f"compiler, `{bundle.upgrade_command}` brings it up to date"
        )
    folder = None if bundle else _wheel_folder()
    if folder and not _best(targets := read_targets(folder)):
        return f"Kernels are installed, but {_why_none_runs(targets, folder)}"
    return ""
