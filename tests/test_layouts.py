"""Every op on every way in which the planner can lay out work."""

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from shapes import LAYOUTS
from table import FLOATS, TABLE, check, sample

import tvm_reduce as tr
from tvm_reduce.schedules.space import CHAIN

EVERY_MECHANISM = ("sum", "var", "argmax", "log_softmax", "layer_norm", "affine_channel")


@pytest.mark.core
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_layout(name, dtype):
    for shape, axis in LAYOUTS.values():
        if axis != () or name != "cross_entropy":
            check(name, sample(shape, dtype, name, offset=1), axis)


@pytest.mark.parametrize("function", [tr.softmax, tr.log_softmax, tr.normalize, tr.layer_norm])
def test_every_layout_in_place(function):
    for shape, axis in (*LAYOUTS.values(), ((9, 700), 1)):
        x = sample(shape)
        expected = function(x, axis=axis)
        np.testing.assert_array_equal(function(x, axis=axis, out=x), expected)


@st.composite
def views(draw, name):
    shape = draw(
        hnp.array_shapes(min_dims=1, max_dims=5, max_side=draw(st.sampled_from([3, 6, 9])))
    )
    shape = (*shape[:-1], shape[-1] * draw(st.sampled_from([1, 1, 5, 13])))
    x = sample(shape, draw(st.sampled_from(FLOATS[:2])), name, draw(st.integers(0, 9)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    x = x[
        tuple(
            slice(draw(st.integers(0, min(1, n - 1))) if step > 0 else None, None, step)
            for n, step in zip(shape, steps)
        )
    ]
    if name != "prod" and draw(st.integers(0, 4)) == 0:
        x = np.broadcast_to(x, (3, *x.shape))
    x = x.transpose(draw(st.permutations(range(x.ndim))))
    return x, draw(st.none() | hnp.valid_tuple_axes(x.ndim, min_size=1))


@pytest.mark.core
@pytest.mark.parametrize("name", TABLE)
@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_strides_and_axes(name, data):
    x, axis = data.draw(views(name))
    before = x.copy()
    check(name, x, axis)
    np.testing.assert_array_equal(x, before)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", EVERY_MECHANISM)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_length_around_the_tiles(name, dtype):
    edges = [16 * CHAIN * vectors for vectors in (1, 2, 4, 8)]
    for n in [
        *range(1, 140),
        *(edge + step for edge in (256, 1016, *edges) for step in (-1, 0, 1)),
    ]:
        for other in (1, 35):
            for shape in ((n, other), (other, n)):
                for axis in (0, 1):
                    check(name, sample(shape, dtype, name, n), axis)


EXOTIC = {
    "reversed": lambda x: x[::-1, ::-1],
    "every other": lambda x: x[:, ::2],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "record field": lambda x: np.rec.fromarrays([x.astype("i1"), x])["f1"].view(np.ndarray),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", [*EVERY_MECHANISM, "cross_entropy", "batch_norm training", "mean", "rms_norm"]
)
@pytest.mark.parametrize("view", EXOTIC)
def test_views_that_are_copied_in_pieces(name, view):
    for shape in ((150, 1500), (2, 150_000), (100_000, 4)):
        for axis in (0, 1, None):
            check(name, EXOTIC[view](sample(shape, offset=1)), axis)


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.maps])
def test_full_size_results_keep_the_memory_order(name):
    x = sample((4, 5, 6, 7)).transpose(0, 3, 1, 2)
    assert check(name, x, (0, 2, 3)).strides == x.strides


def test_memory_order_does_not_change_the_plan():
    x = sample((300, 500))
    c_order, fortran = tr.explain(tr.var, x, 1), tr.explain(tr.var, x.T, 0)
    assert c_order.kernels == fortran.kernels


@pytest.mark.parametrize("name", ["sum", "var", "argmax", "log_softmax", "layer_norm"])
@pytest.mark.parametrize("shape", [(300, 17, 2), (90, 50, 3), (2000, 33, 4), (40, 130, 2)])
def test_a_middle_axis_above_few_columns(name, shape):
    check(name, sample(shape), 1)


@pytest.mark.parametrize("name", ["argmax", "softmax", "log_softmax", "cross_entropy"])
@pytest.mark.parametrize("shape", [(2, 21, 16384), (1, 60, 16384), (3, 100, 4096)])
def test_classes_that_lie_a_large_power_of_two_apart(name, shape):
    check(name, sample(shape), 1)


def test_such_classes_in_place():
    x = sample((2, 21, 16384))
    expected = tr.softmax(x, 1)
    np.testing.assert_array_equal(tr.softmax(x, 1, out=x), expected)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16", "bool"])
def test_the_first_of_tied_extremes_in_any_block_and_direction(dtype):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = np.zeros((3, 2, 5000), dtype)
        x.flat[rng.integers(x.size, size=7)] = 1
        for view in (x, x[..., ::-1], x[::-1, :, :4100], x[:, 0].T, x[..., :300]):
            assert tr.argmax(view) == view.argmax()
            assert np.array_equal(tr.argmax(view, -1), view.argmax(-1))
