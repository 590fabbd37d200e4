"""Note which calls a program makes, so that they can be tuned."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .calls.arrays import view_of
from .calls.dispatch import Site, observed
from .runtime.files import write_whole

FORMAT = 1


def _describe(site: Site) -> dict[str, Any]:
    x, (form, axis, option, _) = view_of(site.x), site.form
    entry: dict[str, Any] = {"op": site.prepared.step.op, "dtype": x.dtype.name, "shape": x.shape}
    if not x.flags.c_contiguous:
        entry["strides"] = [stride // x.itemsize for stride in x.strides]
    entry["channel_axis" if form.endswith(("channels", "groups")) else "axis"] = np.asarray(
        axis
    ).tolist()
    if form.endswith("groups"):
        entry["num_groups"] = int(option)
    return entry if site.out is None else entry | {"out": True}


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the shapes and counts of the calls in the block, never their data, to `path`."""
    file = Path(path).absolute()
    if not os.access(file.parent, os.W_OK) or file.is_dir():  # Better now than after a long run.
        raise OSError(f"cannot write a workload file at {file}")
    counts: Counter[str] = Counter()

    def note(site: Site) -> Callable[[], None]:
        entry = [json.dumps(_describe(site))]
        return lambda: counts.update(entry)

    try:
        with observed(note):
            yield
    finally:
        calls = [
            json.dumps(json.loads(entry) | {"count": count})
            for entry, count in counts.most_common()
        ]
        lines = ",".join(f"\n  {call}" for call in calls)
        write_whole(file, f'{{"format": {FORMAT}, "calls": [{lines}\n]}}\n'.encode())
