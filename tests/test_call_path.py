"""A call depends on its own arguments alone, and the public functions behave as Python's do."""

import inspect
import os
import pickle
import pty
import pydoc
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import CALL
from machine import planning_for
from table import FLOATS

import tvm_reduce as tr
from tvm_reduce import kernel
from tvm_reduce.building import tables
from tvm_reduce.ops.declare import FUNCTIONS, OPS, Form
from tvm_reduce.runtime import descriptions, loading, signatures
from tvm_reduce.runtime.dispatch import Site
from tvm_reduce.runtime.keywords import resolve
from tvm_reduce.runtime.plans import bind, phantom, plan_of
from tvm_reduce.schedules import space

STORED = Path(__file__).parent / "stored"


def test_no_call_imports_another_library(python):
    code = """
        import sys
        x = np.ones((300, 3000), "float32")
        tr.var(x[:, ::2], 1), tr.layer_norm(x), tr.Moments().update([1.0]), tr.explain(tr.sum, x)
        print({"tvm", "tvm_ffi", "torch", "dask"} & set(sys.modules))
    """
    assert python(code) == "set()"


def test_an_interrupt_anywhere_in_the_first_call_is_harmless(python):
    """Each child is interrupted at another Python call, and must then get the right result."""
    code = """
        import itertools, os, sys
        x = np.arange(3000.0).reshape(3, 1000)
        def survives(calls):
            counter, interrupted = itertools.count(), False
            def interrupt(frame, event, _):
                if event == "call" and next(counter) == calls:
                    raise KeyboardInterrupt
            sys.setprofile(interrupt)
            try: tr.sum(x)
            except KeyboardInterrupt: interrupted = True
            sys.setprofile(None)
            return (tr.sum(x) != 4498500) + 2 * (not interrupted)
        statuses, calls = [], 0
        while 2 not in statuses:
            if not (child := os.fork()):
                os._exit(int(survives(calls)))
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            calls += 1 + calls // 12
        print(len(statuses) > 30, set(statuses))
    """
    tr.sum(np.arange(3000.0).reshape(3, 1000))
    assert python(code) == "True {0, 2}"


def test_a_fork_during_another_threads_first_call(python, store):
    code = """
        import os, signal, threading, time
        x = np.arange(3000.0)
        first = threading.Thread(target=tr.sum, args=(x,))
        first.start()
        children = []
        for delay in (0, 0.002, 0.005, 0.01, 0.3):
            time.sleep(delay)
            if not (child := os.fork()):
                signal.alarm(120)
                os._exit(int(tr.sum(x) != 4498500))
            children.append(child)
        print({os.waitpid(child, 0)[1] for child in children})
    """
    assert python(code, TVM_REDUCE_CACHE=store) == "{0}"


def test_a_daemon_thread_inside_a_call_does_not_abort_the_exit(python):
    code = """
        import threading, time
        x = np.ones(4_000_000, "float32")
        tr.logsumexp(x)
        def work():
            while True: tr.logsumexp(x)
        for _ in range(3): threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        print("ending")
    """
    assert [python(code) for _ in range(3)] == ["ending"] * 3


@pytest.mark.full
def test_memory_does_not_grow_with_the_number_of_shapes(python):
    code = """
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
        space = np.ones(200_000, "float32")
        def call(rows, length):
            x = space[: rows * length].reshape(rows, length)
            tr.layer_norm(x, x[0]), tr.var(x[:, ::2], 0)
        for rows in (1, 5, 9, 100):
            for length in (30, 200, 1029): call(rows, length)
        before = resident()
        for rows in range(1, 101):
            for length in range(30, 1030): call(rows, length)
        print((resident() - before) >> 20)
    """
    assert int(python(code)) < 16  # A worker's modules, and the kernels that the start missed.


@pytest.mark.parametrize("wrong", [(1.0,), (True,), 1.0, True, (np.True_,), "1"])
def test_an_argument_is_judged_the_same_after_a_right_one(wrong):
    x = np.ones((3, 4))
    assert tr.sum(x, (1,)).tolist() == tr.sum(x, np.int8(1)).tolist() == [4, 4, 4]
    with pytest.raises(TypeError, match="axis"):
        tr.sum(x, wrong)


def test_only_a_terminal_is_told_of_a_slow_build(python, store, tmp_path):
    """The first build also starts the worker, and a slow `cc` makes sure of the second."""
    (tmp_path / "cc").write_text('#!/bin/sh\nsleep 1.2\nPATH=${PATH#*:} exec cc "$@"\n')
    (tmp_path / "cc").chmod(0o700)
    ours, theirs = pty.openpty()
    for number, stderr in enumerate((theirs, subprocess.PIPE)):
        done = subprocess.run(
            [sys.executable, "-c", f"import numpy as np, tvm_reduce as tr\n{CALL}\n{CALL}"],
            env=os.environ
            | {"TVM_REDUCE_CACHE": f"{store}{number}", "PATH": f"{tmp_path}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=stderr,
            check=True,
        )
    (line,) = os.read(ours, 1000).decode().splitlines()
    assert line.startswith("tvm_reduce: building var_float32") and not done.stderr


def test_signatures_help_and_pickles():
    names = "x axis correction ddof keepdims out dtype where weights"
    assert list(inspect.signature(tr.var).parameters) == names.split()
    assert "var(\n    x:" in pydoc.render_doc(tr.var, renderer=pydoc.plaintext)
    assert "The variance" in pydoc.render_doc(tr, renderer=pydoc.plaintext)
    assert tr.var(x=[1, 3], axis=0) == 1
    assert all(
        pickle.loads(pickle.dumps(getattr(tr, name))) is getattr(tr, name) for name in FUNCTIONS
    )
    assert tr.__version__.count(".") == 2


def test_what_the_first_release_pickled_or_exported_still_opens():
    moments, function, extremes, model = pickle.loads((STORED / "pickles-1.pkl").read_bytes())
    assert (moments.mean().tolist(), function, extremes) == ([2, 20], tr.softmax, (1, 3))
    x = torch.tensor([[1.0, 3], [5, 5]])
    assert isinstance(model[0], tr.torch.LayerNorm)
    with torch.no_grad():
        exported = torch.export.load(STORED / "exported-1.pt2").module()
        expected = torch.nn.functional.batch_norm(model[0](x), None, None, training=True)
        torch.testing.assert_close(model(x), expected)
        losses = torch.nn.functional.cross_entropy(expected, torch.tensor([0, 1]), reduction="none")
        torch.testing.assert_close(exported(x, torch.tensor([0, 1])), (losses, losses.mean()))


@pytest.mark.full
def test_an_array_gives_an_array_and_a_tensor_a_tensor(tmp_path):
    code = """
        import numpy as np, torch, tvm_reduce as tr
        reveal_type(tr.var(np.ones(3), axis=0))
        reveal_type(tr.softmax(torch.ones(3)))
        reveal_type(tr.minmax(torch.ones(3)).max)
        tr.var([1.0], axes=0)
    """
    (tmp_path / "user.py").write_text(textwrap.dedent(code))
    cache = Path(__file__).parents[1] / ".mypy_cache" / "user"
    found = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--follow-imports=silent",
            f"--cache-dir={cache}",
            "user.py",
        ],
        env=os.environ | {"MYPYPATH": str(Path(tr.__file__).parents[1])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    ).stdout.splitlines()
    assert "numpy.ndarray" in found[0] and "Tensor" in found[1] and "Tensor" in found[2], found
    assert "user.py:6: error" in found[3]


def test_the_planner_and_the_schedules_share_their_constants():
    text = "".join(path.read_text() for path in Path(tr.__file__).parent.rglob("structs.pxd"))
    shared = {
        kernel: "OUTER_AXES RANK TILE_CAPACITY",
        space: "CHAIN LONGEST_SHORT_ROW FAR",
        signatures: "MOST_ARRAYS MOST_SCALARS NAME_BYTES",
        descriptions: "SHORT_VARIANTS VARIANTS",
        loading: "UNAVAILABLE",
        tables: "MOST_PARAMETERS MOST_CHOICES MOST_WORDS USAGE_BYTES",
    }
    for module, names in shared.items():
        for name in names.split():
            assert f" {name} = {getattr(module, name)}" in text
    for names in (space.PATTERN_NAMES, Form.__members__):
        assert ", ".join(names).upper() in text


def random_layout(rng):
    """A shape of up to a terabyte, some of whose axes are short, and dense or other strides."""
    ndim = int(rng.integers(1, 6))
    shape = (2 ** (rng.dirichlet([0.6] * ndim) * rng.uniform(10, 38))).astype(int).tolist()
    shape[0] = int(rng.choice([shape[0], 2, 3, 7]))
    if rng.random() < 0.5:
        return shape, np.cumprod([1, *shape[:-1]]).tolist()
    padded = [size * rng.choice([1, 1, 2]) + rng.integers(2) for size in shape]
    strides = np.cumprod([rng.choice([1, 1, 3]), *padded[:-1]]) * rng.choice([1, 1, 1, -1], ndim)
    return shape, strides.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "var",
        "argmax",
        "softmax",
        "layer_norm",
        "mean_of_losses",
        "batch_norm",
        "batch_norm_backward",
    ],
)
def test_plans_for_huge_arrays_keep_the_memory_promise(name):
    """Nothing runs, so the arrays need no memory."""
    rng, op = np.random.default_rng(0), OPS[name]
    for cores in (1, 2, 16, 256):
        with planning_for(cores):
            for _ in range(1000):
                (shape, strides), dtype = random_layout(rng), str(rng.choice(FLOATS))
                axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist()) or (0,)
                axis = axes if op.form is Form.ALONG else axes[0]
                x, shapes = (
                    phantom(shape, strides, dtype),
                    bind(op, None, shape, axis, False).shapes,
                )
                roles = [op.arguments[each].role for each in op.arrays[1:]]
                operands = tuple(phantom(shapes[role], None, "int16") for role in roles)
                plan = plan_of(Site(op, x, axis, False, None, (0,) * len(op.scalars), operands))
                allowed = x.nbytes / 100 + 2**20  # A failure must not try to print x.
                assert plan.scratch_bytes <= allowed, (shape, strides, axis, dtype)
                assert len(plan.launches) < 2000


def test_gathered_weights_under_many_outputs_keep_the_memory_promise():
    shape = (100, 1_000_000, 7)
    x, weights = phantom(shape, None, "float16"), phantom(shape, (0, 14, 2), "float32")
    op, _, operands, _ = resolve(OPS["logsumexp"], x, None, None, None, weights, None, 1)
    allowed = x.nbytes / 100 + 2**20
    plan = plan_of(Site(op, x, 1, False, None, (), operands))
    assert plan.scratch_bytes <= allowed
