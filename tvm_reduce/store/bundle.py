"""Bundles: libraries built ahead of time, in a folder that can be moved."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cpu import Cpu, host
from . import ffi
from .records import FILE_NAME

FORMAT = 1
MANIFEST = "manifest.json"


class BundleError(RuntimeError):
    """A bundle cannot be used here."""


def runtime_version() -> str:
    """The part of TVM's runtime version within which its ABI is stable."""
    return ".".join(map(str, ffi.version()[:2]))


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Each target's `folder`, `flags`, `runtime` and the checksums of its `files`."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise BundleError(
                f"{folder} has bundle format {manifest['format']}; upgrade tvm_reduce to read it"
            )
        targets = {
            name: {
                "folder": Path(each["folder"]).name,
                "flags": list(each["flags"]),
                "runtime": each["runtime"],
                "files": dict(each["files"]),
            }
            for name, each in manifest["targets"].items()
        }
        if any(each["folder"] in ("", "..") for each in targets.values()):
            raise ValueError("a target has no folder of its own")
        return targets
    except FileNotFoundError:
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error!r}") from None


@dataclass(frozen=True)
class Bundle:
    folder: Path  # of one target
    cpu: Cpu
    files: frozenset[str]

    @staticmethod
    def open(folder: Path) -> Bundle:
        """The best target that the host can run, with every file checked."""
        folder = folder.expanduser().absolute()
        targets = read_manifest(folder)
        missing = {name: set(each["flags"]) - host().flags for name, each in targets.items()}
        runnable = [name for name in targets if not missing[name]]
        if not runnable:
            needs = "; ".join(
                f"{name} needs {', '.join(sorted(flags))}" for name, flags in missing.items()
            )
            raise BundleError(f"this CPU lacks instructions for every target in {folder}: {needs}")
        name = max(runnable, key=lambda name: (name == host().name, len(targets[name]["flags"])))
        target = targets[name]
        if target["runtime"] != runtime_version():
            raise BundleError(
                f"{folder} was built for the tvm_ffi {target['runtime']} runtime, "
                f"but this is {runtime_version()}"
            )
        own = folder / target["folder"]
        for file, expected in target["files"].items():
            path = own / file
            if not path.is_file() or checksum(path) != expected:
                raise BundleError(f"{path} is missing or damaged; copy or build the bundle again")
        return Bundle(own, Cpu(name, frozenset(target["flags"])), frozenset(target["files"]))

    @property
    def log(self) -> Path:
        return self.folder / FILE_NAME

    def library(self, name: str) -> Path | None:
        return self.folder / name if name in self.files else None
