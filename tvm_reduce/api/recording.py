"""Note which calls a program makes, so that they can be tuned."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..ops.declare import Form
from ..runtime.dispatch import Site, observed
from ..runtime.plans import dense_strides, plan_of
from ..store.files import write_whole

FORMAT = 2


def _unusual_operands(site: Site, shape: Sequence[int]) -> dict[str, Any]:
    """Those that are left out or broadcast, either of which takes other kernels."""
    found: dict[str, Any] = {}
    for name, each in zip(site.op.arrays[1:], site.parameters):
        if each is None:
            found[name] = None
        elif site.op.arguments[name].broadcasts and tuple(each.shape) != tuple(shape):
            found[name] = tuple(each.shape)
    return found


def _describe(site: Site) -> dict[str, Any]:
    plan, form = plan_of(site), site.op.form if site.form is None else site.form
    entry: dict[str, Any] = {"op": plan.stage.op.name, "dtype": plan.dtype, "shape": plan.shape}
    dense = dense_strides(plan.shape, range(len(plan.shape)))
    if any(size > 1 and a != b for size, a, b in zip(plan.shape, plan.strides, dense)):
        entry["strides"] = plan.strides
    entry["axis" if form < Form.CHANNELS else "channel_axis"] = np.asarray(site.axis).tolist()
    if form is Form.GROUPS:
        entry["num_groups"] = int(site.option)
    if operands := _unusual_operands(site, plan.shape):
        entry["operands"] = operands
    return entry if site.out is None else entry | {"out": True}


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the shapes and counts of the calls in the block, never their data, to `path`."""
    file = Path(path).absolute()
    if not os.access(file.parent, os.W_OK) or file.is_dir():  # Better now than after a long run.
        raise OSError(f"cannot write a workload file at {file}")
    counts: Counter[str] = Counter()

    def note(site: Site) -> None:
        counts[json.dumps(_describe(site))] += 1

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
