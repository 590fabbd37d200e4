"""Arguments, result types, empty arrays and bad input."""

import math

import numpy as np
import pytest
import torch
from shapes import LAYOUTS
from table import FLOATS, TABLE, check, sample

import tvm_reduce as tr
from tvm_reduce.dtypes import INTEGERS

X = sample((6, 20))
WEIGHT = np.ones(20, "float32")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", FLOATS)
def test_tensors_give_what_arrays_give(name, dtype):
    x = sample((6, 5, 40), dtype, name).transpose(0, 2, 1)
    tensor = torch.from_numpy(x.astype("float64")).to(getattr(torch, dtype))
    expected = TABLE[name].call(x, 1)
    for _ in range(2):  # The second call takes the cached path.
        result = TABLE[name].call(tensor, 1)
        assert str(result.dtype) == f"torch.{expected.dtype}"
        np.testing.assert_array_equal(result.double(), expected.astype("float64"))
    wide = {"batch_norm_stats": "float32"} if "16" in dtype else {}
    assert expected.dtype == (
        "int64" if ("arg" in name or name == "nancount") else wide.get(name, dtype)
    )


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_equal_numpy(dtype):
    rng = np.random.default_rng(0)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for layout in ("rows", "short rows", "one output", "folded columns", "columns"):
        shape, axis = LAYOUTS[layout]
        x = rng.integers(low, high, shape, dtype, endpoint=True)
        for name in ("sum", "prod", "max", "min", "argmax", "argmin", "nansum", "nanmax"):
            own = x | True if name == "prod" else x
            np.testing.assert_array_equal(
                getattr(tr, name)(own, axis), getattr(np, name)(own, axis), strict=True
            )
        for name in ("mean", "std", "nanmean", "norm 2"):
            assert check(name, x, axis).dtype == "float64"


def test_array_likes_and_dlpack_objects():
    class Exported:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    assert tr.var([1, 2, 3, 4]) == 1.25
    assert tr.sum(2.5) == 2.5
    assert tr.sum(Exported()) == tr.sum(X)
    assert type(tr.sum(X)) is np.float32
    assert tr.sum(torch.ones(3)).shape == ()
    assert tr.sum(torch.ones(3)._neg_view()) == -3
    assert tr.affine_channel([[1.0, 2.0]], [2, 3], [1, 1]).tolist() == [[3, 7]]


def test_tensors_stay_resizable():
    tensor = torch.ones(4)
    tr.sum(tensor)
    assert tensor.resize_(1000).numel() == 1000


def test_keepdims_and_correction():
    assert tr.var(X, 1, keepdims=True).shape == (6, 1)
    assert tr.argmax(X, keepdims=True).shape == (1, 1)
    assert tr.var([1, 2, 3], ddof=1) == tr.var([1, 2, 3], correction=1) == 1
    assert tr.var([1, 2, 3], correction=2.5) == 4
    assert np.isnan(tr.var([1, 2, 3], correction=3)) and np.isnan(tr.std([1, 2], correction=5))


def test_empty_input():
    x = np.empty((0, 3), "float32")
    for function, value in [
        (tr.sum, 0),
        (tr.prod, 1),
        (tr.vector_norm, 0),
        (tr.mean, np.nan),
        (tr.var, np.nan),
        (tr.logsumexp, -np.inf),
    ]:
        np.testing.assert_array_equal(
            function(x, axis=0), np.full(3, value, "float32"), strict=True
        )
        assert function(x, axis=1).shape == (0,)
    for function in (tr.max, tr.argmin, tr.nanmax, tr.minmax):
        with pytest.raises(ValueError, match="no elements"):
            function(x, 0)
    assert tr.softmax(x, 0).shape == tr.layer_norm(torch.empty(0, 3)).shape == (0, 3)
    assert np.isnan(tr.cross_entropy(x, np.empty(0, int)))
    assert tr.cross_entropy(x, np.empty(0, int), reduction="sum") == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out(layout):
    shape, axis = LAYOUTS[layout]
    x = sample(shape)
    for function in (tr.var, tr.log_softmax, tr.layer_norm):
        expected = np.asarray(function(x, axis=axis))
        for out in (
            np.empty_like(expected),
            np.empty_like(expected, order="F"),
            np.empty(expected.shape),
            torch.empty(expected.shape),
        ):
            assert function(x, axis=axis, out=out) is out
            np.testing.assert_allclose(out, expected, rtol=2e-6, atol=2e-6)
    own = x.copy()
    np.testing.assert_array_equal(tr.log_softmax(own, axis, out=own), tr.log_softmax(x, axis))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_large_out_at_any_offset(dtype):
    """These results are large enough for streaming stores, which must be aligned."""
    x = np.resize(sample(100_003, dtype), (3001, 3001))
    space, weight = np.zeros(x.size + 40, dtype), np.arange(3001, dtype="float32")
    calls = [
        lambda **out: tr.log_softmax(x, **out),
        lambda **out: tr.affine_channel(x, weight, weight, **out),
        lambda **out: tr.affine_channel(x, weight, weight, channel_axis=0, **out),
    ]
    for start, call in zip((1, 8, 33), calls):
        space[:] = 0
        out = space[start : start + x.size].reshape(x.shape)
        assert call(out=out).tobytes() == call().tobytes()
        assert not space[:start].any() and not space[start + x.size :].any()


@pytest.mark.parametrize("shape", [(60_001, 77), (9001, 515), (301, 21, 731)])
@pytest.mark.parametrize("function", [tr.softmax, tr.layer_norm])
def test_large_out_in_place_or_with_gaps(function, shape):
    """A streamed vector may span two rows, but only where one follows the other directly."""
    x = np.resize(sample(100_003), shape)
    expected = function(x, axis=1)
    padded = np.full((*shape[:-1], shape[-1] + 3), 7, "float32")
    function(x, axis=1, out=padded[..., 1:-2])
    assert np.array_equal(padded[..., 1:-2], expected)
    assert (padded[..., [0, -2, -1]] == 7).all()
    assert np.array_equal(function(x, axis=1, out=x), expected)


def test_out_that_overlaps_an_input():
    space = sample(130)
    x, shifted = space[:120].reshape(6, 20), space[7:127].reshape(6, 20)
    for call, out in [
        (lambda **o: tr.softmax(x, **o), shifted),
        (lambda **o: tr.sum(x, 0, **o), x[2]),
        (lambda **o: tr.rms_norm(x, x[0], **o), x),
    ]:
        expected = call()
        np.testing.assert_array_equal(call(out=out), expected)


def test_writing_to_a_tensor_is_seen_by_autograd():
    leaf, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    product = (leaf * saved).sum()
    tr.softmax(torch.ones(3), out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        product.backward()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(6, 20), (2, 400_000)])
def test_parameters_of_either_width_beside_half_input(dtype, shape):
    x, weight = sample(shape, dtype), sample(shape[1], dtype)
    for function in (tr.layer_norm, tr.affine_channel):
        narrow, wide = (
            function(x, weight, weight),
            function(x, weight.astype("float32"), weight.astype("float32")),
        )
        np.testing.assert_allclose(
            narrow.astype("float32"), wide.astype("float32"), rtol=2**-7, atol=1e-5
        )


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("shape", [(8, 5, 3, 3), (70_000, 5)])
def test_running_statistics_follow_pytorch(kind, shape):
    x = sample(shape, "float64", offset=3)
    mean, var, theirs = (
        kind(np.zeros(5)),
        kind(np.ones(5)),
        torch.nn.BatchNorm1d(5, momentum=0.3).double(),
    )
    for _ in range(2):
        tr.batch_norm(kind(x), mean, var, training=True, momentum=0.3)
        theirs(torch.tensor(x).flatten(2) if x.ndim > 2 else torch.tensor(x))
    np.testing.assert_allclose(
        [mean.tolist(), var.tolist()],
        [theirs.running_mean.tolist(), theirs.running_var.tolist()],
        rtol=1e-12,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(50, 7), (3, 7, 200, 150)])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_cross_entropy_follows_pytorch(reduction, shape, kind):
    x = sample(shape)
    target = np.random.default_rng(0).integers(-1, 7, np.delete(shape, 1))
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(x).double(), torch.tensor(target), ignore_index=-1, reduction=reduction
    )
    options = {"axis": 1, "ignore_index": -1, "reduction": reduction}
    for dtype in ("int64", "int8"):
        result = tr.cross_entropy(kind(x), kind(target.astype(dtype)), **options)
        assert result.dtype == kind(x).dtype
        np.testing.assert_allclose(result, expected, rtol=5e-6)
    for wrong in (7, -2, 2**40):
        target.flat[-1] = wrong
        with pytest.raises(IndexError, match=str(wrong)):
            tr.cross_entropy(kind(x), kind(target), **options)


def read_only(array):
    array.flags.writeable = False
    return array


def freed(tensor):
    view = tensor[4:]
    tensor.untyped_storage().resize_(0)
    return view


def test_an_axis_error_has_its_numbers():
    with pytest.raises(np.exceptions.AxisError) as caught:
        tr.sum(X, (0, 5))
    assert (caught.value.axis, caught.value.ndim) == (5, 2)


REFUSED = [
    (lambda: tr.layer_norm(np.ma.array([1.0], mask=True)), TypeError, "masked"),
    (lambda: tr.sum(np.ones(3, complex)), TypeError, "complex"),
    (lambda: tr.sum(torch.ones(3, dtype=torch.complex64)), TypeError, "complex"),
    (lambda: tr.sum(["a"]), TypeError, "dtype"),
    (lambda: tr.sum(np.ones(3, np.longdouble)), TypeError, "dtype"),
    (lambda: tr.sum(torch.ones(3, device="meta")), ValueError, "device"),
    (lambda: tr.sum(torch.ones(3).to_sparse()), TypeError, "dense"),
    (lambda: tr.sum(torch._efficientzerotensor(5)[2:]), ValueError, "no data"),
    (lambda: tr.sum(freed(torch.ones(9))), ValueError, "no data"),
    (lambda: tr.max(torch.ones(3, dtype=torch.uint8).view(torch.uint4)), TypeError, "uint4"),
    (lambda: tr.argmax(np.broadcast_to(np.uint8(1), 2**63 - 1)), ValueError, "too many"),
    (lambda: tr.group_norm(X, 2.0), TypeError, "num_groups"),
    (lambda: tr.sum(X, 2), np.exceptions.AxisError, "axis 2"),
    (lambda: tr.sum(X, (0, -2)), ValueError, "repeated"),
    (lambda: tr.sum(X, [0]), TypeError, "axis"),
    (lambda: (tr.sum(X, 1), tr.sum(X, 1.0)), TypeError, "axis"),
    (lambda: tr.sum(X, 0, out=read_only(np.empty(20, "float32"))), ValueError, "out is read-only"),
    (lambda: tr.sum(X, 0, out=np.empty(6, "float32")), ValueError, "out must have shape"),
    (lambda: tr.sum(X, 0, out=np.empty(20, int)), TypeError, "out has dtype"),
    (lambda: tr.sum(X, 0, out=[0] * 20), TypeError, "out must be"),
    (lambda: tr.sum(X, 0, out=torch.empty(1).expand(20)), ValueError, "broadcast"),
    (
        lambda: tr.softmax(torch.ones(3, requires_grad=True), out=torch.empty(3)),
        RuntimeError,
        "gradient",
    ),
    (
        lambda: tr.rms_norm(X, torch.ones(20, requires_grad=True)),
        RuntimeError,
        "weight needs a gradient",
    ),
    (lambda: tr.argmax(X, 0, out=np.empty(20, "int8")), TypeError, "out has dtype"),
    (
        lambda: tr.batch_norm(X, WEIGHT.copy(), torch.ones(1).expand(20), training=True),
        ValueError,
        "running_var is broadcast",
    ),
    (lambda: tr.var(X, ddof=1, correction=1), ValueError, "both"),
    (lambda: tr.vector_norm(X, "fro"), TypeError, "ord"),
    (lambda: tr.vector_norm(X, math.nan), ValueError, "ord"),
    (lambda: tr.layer_norm(X, WEIGHT[1:]), ValueError, "weight must have shape"),
    (lambda: tr.layer_norm(X, eps=-1), ValueError, "eps"),
    (lambda: tr.group_norm(X, 3), ValueError, "num_groups"),
    (lambda: tr.batch_norm_stats(WEIGHT), np.exceptions.AxisError, "channel_axis"),
    (lambda: tr.batch_norm(X), ValueError, "running_mean"),
    (lambda: tr.batch_norm(X[:1], training=True), ValueError, "more than one value"),
    (
        lambda: tr.batch_norm(X, WEIGHT.copy(), read_only(WEIGHT.copy()), training=True),
        ValueError,
        "running_var is read-only",
    ),
    (lambda: tr.cross_entropy(X, np.zeros(6)), TypeError, "integer"),
    (lambda: tr.cross_entropy(X, np.zeros(5, int)), ValueError, "target must have shape"),
    (lambda: tr.cross_entropy(X, np.zeros(6, int), reduction="max"), ValueError, "reduction"),
    (lambda: tr.set_num_threads(0), ValueError, "from 1"),
]


@pytest.mark.parametrize(("call", "error", "cause"), REFUSED)
def test_bad_input_is_refused_with_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
