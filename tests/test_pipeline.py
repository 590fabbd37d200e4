"""Rows whose passes share a loop with those of other rows."""

import numpy as np
import pytest
from machine import deciding
from table import TABLE, check, sample
from views import fenced

import tvm_reduce as tr

pytestmark = pytest.mark.xdist_group("pipeline")  # The tests share their kernels.

# Rows of 1,100 give batches of three, or of four with four in flight. Longer ones go singly.
SHAPES = [*((count, 1100) for count in (*range(8, 27), 2100)), *((n, 4099) for n in range(1, 7))]
USUAL = ("softmax", "log_softmax", "cross_entropy", "layer_norm")
OTHERS = ("logsumexp", "rms_norm", "group_norm", "batch_norm training")
NAMES = [*USUAL, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]


@pytest.fixture(params=[1, pytest.param(4, marks=pytest.mark.full)], autouse=True)
def pipelined(request):
    with deciding(pipeline=1, rows=request.param):
        yield


def distinct_rows(shape, dtype="float32"):
    """A maximum or a sum that is applied to another row then shows."""
    rng = np.random.default_rng(shape[0])
    scale, offset = rng.uniform(0.3, 2, (shape[0], 1)), rng.uniform(-90, 90, (shape[0], 1))
    return (sample(shape, "float64") * scale + offset).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_any_number_of_batches(name):
    for turn, shape in enumerate(SHAPES):
        check(name, fenced(distinct_rows(shape), turn % 2), 1)


def test_those_shapes_are_pipelined():
    for shape in ((8, 1100), (2100, 1100)):
        (use,) = tr.explain(tr.softmax, distinct_rows(shape)).kernels
        assert use.decisions["pipeline"]


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_in_place(name):
    for shape in SHAPES:
        x = distinct_rows(shape)
        expected = TABLE[name].call(x, 1)
        np.testing.assert_array_equal(TABLE[name].call(x, 1, out=x), expected)


@pytest.mark.parametrize("name", ["log_softmax", "layer_norm"])
def test_an_odd_row_in_any_batch_leaves_the_others_alone(name):
    for row in range(20):
        for factor in (1e25, np.nan):
            x = distinct_rows((20, 1100))
            x[row] *= factor
            check(name, x, 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", "bfloat16"), ("softmax", "float64"), ("layer_norm", "float64")]
)
def test_other_dtypes(name, dtype):
    check(name, fenced(distinct_rows((50, 1100), dtype), 0), 1)


def test_planes_and_a_mask():
    x = distinct_rows((4 * 30, 301)).reshape(4, 30, 301)
    check("softmax", x, (0, 2))
    check("softmax", x, (0, 2), where=sample(x.shape, seed=1) > -1)
