"""Every op builds and runs in every dtype, and on the oldest target."""

from pathlib import Path

import numpy as np
import pytest
from expectation import FLOATS, INTEGERS
from shapes import LAYOUTS
from table import TABLE, check, sample
from values import values

import tvm_reduce as tr

# One kernel does each of these, and together they reach every pattern with 16-byte vectors.
SMALL_LAYOUTS = {
    "short_rows": ((301, 3), 1),
    "medium_rows": ((37, 29), 1),
    "rows": ((9, 301), 1),
    "long_rows": ((3, 2051), 1),
    "columns": ((21, 125), 0),
    "narrow_columns": ((50, 7), 0),
}


def small_layout(turn):
    return list(SMALL_LAYOUTS.values())[turn % len(SMALL_LAYOUTS)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_op_in_every_dtype(name, dtype):
    """Each integer type takes another pattern. Floats meet them all in test_layouts.py."""
    shape, axis = LAYOUTS["rows"] if dtype in FLOATS else small_layout(INTEGERS.index(dtype))
    rng = np.random.default_rng(0)
    for kind in ["ordinary", *["whole range"] * (dtype in INTEGERS)]:
        check(name, values(rng, name, shape, dtype, kind), axis)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_total_losses_in_every_dtype(dtype, reduction):
    x = values(np.random.default_rng(0), "cross_entropy", (37, 100), dtype)
    check("cross_entropy", x, 1, reduction=reduction, ignore_index=0)


def check_the_table():
    """Entries take the layouts in turns. Returns the patterns that they reached."""
    reached = set()
    for turn, name in enumerate(TABLE):
        shape, axis = small_layout(turn)
        dtypes = ["float32", FLOATS[1 + turn // 4 % 3]] if turn % 4 == 0 else ["float32"]
        for dtype in dtypes:
            x = sample(shape, dtype, name, offset=1)
            check(name, x, axis)
            explanation = tr.explain(TABLE[name].call, x, axis)
            assert explanation.cpu == "x86-64-v2"
            reached.add(explanation.pattern)
        if name in ("var", "softmax"):  # These are cut, merged and finished.
            check(name, sample((30_011, 3), name=name), 0)
    return reached


def test_the_table_on_the_oldest_target(python):
    code = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_dtypes import check_the_table
        print(*check_the_table())
    """
    assert set(python(code, TVM_REDUCE_TARGET="x86-64-v2").split()) == set(SMALL_LAYOUTS)
