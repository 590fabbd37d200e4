"""Running `tvm-reduce` as users do."""

import os
import subprocess
import sys
import textwrap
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
    output = process.communicate(timeout=900)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def run_with_library(code, library, without_package=True, python=(sys.executable,), **variables):
    """In a new process, where `path` is that of an exported library. Returns what it prints."""
    hidden = ["tvm_reduce", "torch"] if without_package else []
    start = f"""
import sys
sys.modules.update(dict.fromkeys({hidden}))
sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np
path = sys.argv[1]
"""
    done = subprocess.run(
        [*python, "-c", start + textwrap.dedent(code), library],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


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
