"""Running `tvm-reduce` as users do."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tvm_reduce.cpu import host

CALL = "print(tr.var(np.arange(3000, dtype='float32').reshape(3, 1000) % 4, 1)[0])"
RIGHT = "1.25"


def start(store, *arguments, prefix=(), **variables):
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "tvm_reduce", *map(str, arguments)],
        env=os.environ | {"TVM_REDUCE_CACHE": str(store), "COLUMNS": "200"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def command(store, *arguments, status=0, **options):
    process = start(store, *arguments, **options)
    output = process.communicate(timeout=400)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def log_of(store):
    return store / "tuning" / f"{host().name}.jsonl"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_using(store):
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [environment.parent.name] * (os.fsencode(store) in environment.read_bytes())
        except OSError:
            continue
    return found
