"""`where`, `weights`, `initial` and `dtype`, beside exact values. The fuzzer combines them."""

import numpy as np
import pytest
import torch
from exact import used
from expectation import result_dtype
from shapes import LAYOUTS
from table import TABLE, check
from values import WEIGHTS, kinds_for, sample, selection, spoil, values, weights_of
from variants import FORMS, broadcast_shape

import tvm_reduce as tr

nan, inf = np.nan, np.inf
X = sample((6, 100))
SOME = sample((6, 100), seed=1) > -1


def taking(keyword):
    return [name for name, entry in TABLE.items() if keyword in entry.keywords]


def check_with(rng, name, x, axis, keyword, form="full", kind="ordinary"):
    """Draws the keyword's array, and spoils the elements of x that it leaves out."""
    shape, x = broadcast_shape(rng, form, x.shape, axis), x.copy()
    if keyword == "where":
        keywords = {"where": selection(rng, shape)}
    else:
        keywords = {"weights": weights_of(rng, shape, x.dtype.name, kind)}
    spoil(rng, x, used(**keywords))
    if "initial" in TABLE[name].keywords:
        keywords["initial"] = 0.5
    check(name, x, axis, **keywords)


@pytest.mark.parametrize("name", taking("where"))
def test_every_op_with_where(name):
    rng = np.random.default_rng(0)
    for kind in ("ordinary", *kinds_for(name)):
        for _ in range(3):
            check_with(rng, name, values(rng, name, X.shape, "float32", kind), 1, "where")
    initial = {"initial": -1} if "initial" in TABLE[name].keywords else {}
    check(name, X, 1, where=np.zeros(X.shape, bool), **initial)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", taking("weights"))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_every_op_with_weights(name, dtype, weights):
    rng = np.random.default_rng(WEIGHTS.index(weights))
    for kind in ("ordinary", *kinds_for(name)):
        check_with(rng, name, values(rng, name, X.shape, dtype, kind), 1, "weights", kind=weights)
    check(name, np.full(X.shape, nan, dtype), 1, weights=np.zeros(X.shape, dtype))


@pytest.mark.parametrize("name", taking("initial"))
def test_every_op_with_initial(name):
    x = sample(X.shape, name=name)
    x[0] = nan
    for initial in (-inf, -4.5, 0, 1.75, 4.5, inf, nan):
        check(name, x, 1, initial=initial)
        check(name, x, 1, initial=initial, where=SOME & (np.arange(6) != 1)[:, None])


@pytest.mark.parametrize("name", taking("dtype"))
def test_every_op_with_dtype(name):
    x = values(np.random.default_rng(0), name, X.shape, "float32", in_float64=True)
    for dtype in ("float64", "float16"):
        check(name, x, 1, dtype=dtype)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("name", "keyword", "dtype"),
    [
        *((name, "where", "float32") for name in ("mean", "var", "max", "logsumexp", "softmax")),
        *((name, "weights", "float32") for name in ("mean", "var", "logsumexp")),
        ("mean", "where", "float64"),
        ("var", "weights", "float64"),
    ],
)
def test_every_layout(name, keyword, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in LAYOUTS.values():
        x = sample(shape, dtype, name, offset=1000 * (name == "var"))
        for form, kind in zip(FORMS, rng.permutation(WEIGHTS)):
            check_with(rng, name, x, axis, keyword, form, kind)


@pytest.mark.parametrize("name", ["sum", "mean", "nanvar", "logsumexp"])
def test_where_and_weights_together(name):
    rng = np.random.default_rng(0)
    x, weights = sample(X.shape, name=name), weights_of(rng, X.shape, "float32", "wide")
    for array in (x, weights):
        spoil(rng, array, SOME)
    check(name, x, 1, where=SOME, weights=weights)


@pytest.mark.parametrize("name", ["var", "nanstd"])
def test_the_correction_is_taken_from_the_sum_of_the_weights(name):
    weights = (np.arange(100) < np.array([0, 1, 2, 3, 4, 100])[:, None]) * np.float32(0.5)
    for correction in (0.5, 1):
        check(name, X, 1, weights=weights, correction=correction)
        check(name, X, 1, where=weights > 0, correction=correction)


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_weighted_result_just_below_overflow(name, dtype):
    large, small = np.full(100, np.finfo(dtype).max * 0.9), np.full(100, 0.01, dtype)
    check(name, large, 0, weights=small)
    check(name, small, 0, weights=large)


def test_a_mean_whose_weights_cancel_is_nan():
    assert np.isnan(tr.mean(X, 1, weights=np.resize(np.float32([1, -1]), 100))).all()


@pytest.mark.parametrize(
    ("dtype", "weights", "result"),
    [
        ("float32", "float64", "float64"),
        ("float32", "float16", "float32"),
        ("float16", "float32", "float32"),
        ("float32", "int64", "float32"),
        ("float16", "bool", "float16"),
        ("int16", "float32", "float64"),
        ("int16", "uint8", "float64"),
    ],
)
def test_float_weights_promote_the_result(dtype, weights, result):
    rng = np.random.default_rng(0)
    x = values(rng, "sum", X.shape, dtype)
    assert check("sum", x, 1, weights=weights_of(rng, (100,), weights)).dtype == result


def test_lists_and_scalars_as_operands():
    x = np.array([1.0, 2, 4])
    assert tr.sum(x, where=[True, False, True]) == 5
    assert tr.sum(x, weights=[3, 0, 0.5]) == 5
    assert tr.sum(x, weights=2) == 14
    assert tr.sum(X, 1, weights=2.0).dtype == X.dtype
    assert tr.sum(x, where=False) == 0
    assert tr.max(x, where=True) == 4


def test_any_byte_but_zero_is_true():
    where = np.resize(np.uint8([0, 1, 2, 128, 255]), X.shape)
    for function in (tr.mean, tr.var):
        expected = function(X, 1, where=where > 0)
        np.testing.assert_array_equal(function(X, 1, where=where.view(bool)), expected)


def test_an_out_that_overlaps_the_weights():
    weights = np.abs(sample(X.shape, seed=2))
    check("mean", X, 1, weights=weights, out=weights[-1, :6])


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_an_integer_initial_is_exact(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    for initial in (low, low + 1, 2**53 + 1, high - 1, high):
        assert int(tr.max(np.full(100, low, dtype), initial=initial)) == initial
        assert int(tr.min(np.full(100, high, dtype), initial=initial)) == initial


@pytest.mark.parametrize("name", taking("initial"))
def test_no_elements_give_the_initial(name):
    function = getattr(tr, name)
    assert function(np.empty((2, 0), "float32"), 1, initial=1.5).tolist() == [1.5, 1.5]
    assert function(np.empty((0, 2), "float32"), 1, initial=1.5).shape == (0,)
    assert int(function(np.empty(0, "int64"), initial=2**63 - 1)) == 2**63 - 1


def test_a_range_of_no_integers_is_the_dtypes_own_reversed():
    assert tr.minmax(np.zeros(100, "int16"), where=False) == (32767, -32768)


@pytest.mark.parametrize("name", ["nanargmax", "nanargmin"])
def test_an_index_skips_nan_beside_infinities(name):
    x = np.full((2, 100), nan, "float32")
    with pytest.raises(ValueError, match="NaN"):
        getattr(tr, name)(x, 1)
    x[:, 70:] = [[inf], [-inf]]
    assert getattr(tr, name)(x, 1).tolist() == [70, 70]


BAD_CALLS = [
    (tr.sum, {"where": SOME[:, :99]}, ValueError, "where"),
    (tr.sum, {"where": SOME[None]}, ValueError, "where"),
    (tr.softmax, {"where": SOME.T}, ValueError, "where"),
    (tr.sum, {"where": SOME.astype("uint8")}, TypeError, "where"),
    (tr.softmax, {"where": X}, TypeError, "where"),
    (tr.mean, {"weights": np.ones(6, "float32")}, ValueError, "weights"),
    (tr.mean, {"weights": np.ones((2, 6, 100), "float32")}, ValueError, "weights"),
    (tr.mean, {"weights": np.ones(100, "complex64")}, TypeError, "weights"),
    (tr.mean, {"weights": "heavy"}, TypeError, "weights"),
    *((getattr(tr, name), {"where": SOME}, ValueError, "initial") for name in taking("initial")),
    (tr.max, {"initial": 1j}, TypeError, "initial"),
    (tr.max, {"initial": [1, 2]}, (TypeError, ValueError), "initial"),
    (tr.mean, {"dtype": "int64"}, TypeError, "dtype"),
    (tr.sum, {"dtype": "complex64"}, TypeError, "dtype"),
    (tr.argmax, {"where": SOME}, TypeError, "where"),
]


@pytest.mark.parametrize(("function", "keywords", "error", "word"), BAD_CALLS)
def test_a_bad_keyword_is_named_before_anything_is_written(function, keywords, error, word):
    out = np.full_like(function(X, 1), 7)
    for target in ({}, {"out": out}):
        with pytest.raises(error, match=word):
            function(X, 1, **keywords, **target)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("dtype", "initial"),
    [("uint8", 256), ("uint8", -1), ("int64", 2**63), ("uint64", 2**64), ("int64", inf)],
)
def test_an_initial_out_of_range_is_refused(dtype, initial):
    with pytest.raises(OverflowError):
        tr.max(np.zeros(3, dtype), initial=initial)


def differentiable(keyword):
    return [name for name in taking(keyword) if result_dtype(name, "float64") == "float64"]


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def with_where(name, where):
    """The entry as a function of x, with an `initial` that wins in some rows."""
    initial = {"initial": 0.25} if "initial" in TABLE[name].keywords else {}
    return lambda x: TABLE[name].results(x, 1, where=where, **initial)


def check_two_derivatives(function, *leaves):
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("name", [name for name in differentiable("where") if name != "norm 0"])
def test_gradients_with_where(name):
    x, where = sample(X.shape, "float64", name), torch.from_numpy(SOME)
    x[0], x[1] = -0.5 - abs(x[0]), 0.5 + abs(x[1])
    function = with_where(name, where)
    if TABLE[name].maps:  # These have no second derivative, and differences of -inf are NaN.
        assert torch.autograd.gradcheck(lambda x: function(x)[0][where], leaf(x), fast_mode=True)
    else:
        check_two_derivatives(function, leaf(x))


@pytest.mark.parametrize("name", differentiable("weights"))
@pytest.mark.parametrize("shape", [(6, 100), (100,), (6, 1)])
def test_gradients_with_weights(name, shape):
    x, weights = sample(X.shape, "float64", name), 0.5 + abs(sample(shape, seed=2))
    options = {"correction": 1} if "var" in name or "std" in name else {}
    check_two_derivatives(
        lambda x, weights: TABLE[name].results(x, 1, weights=weights, **options),
        leaf(x),
        leaf(weights),
    )


def spoiled_rows():
    """x, and what is used of it. Nothing is left of the first row."""
    x, where = sample(X.shape, "float64"), SOME.copy()
    where[0] = False
    x[~where] = np.resize([nan, inf, -inf], (~where).sum())
    return x, torch.from_numpy(where)


def gradients_of(results, *leaves):
    upstream = [torch.from_numpy(sample(each.shape, "float64", seed=3)) for each in results]
    return torch.autograd.grad(results, leaves, upstream)


@pytest.mark.parametrize("name", differentiable("where"))
def test_what_is_left_out_has_no_gradient(name):
    x, where = spoiled_rows()
    function, spoiled, clean = with_where(name, where), leaf(x), leaf(np.where(where, x, 1))
    (gradient,) = gradients_of(function(spoiled), spoiled)
    assert gradient.isfinite().all() and not gradient[~where].any()
    assert torch.equal(gradient, *gradients_of(function(clean), clean))


@pytest.mark.parametrize("name", differentiable("weights"))
def test_an_element_of_no_weight_has_no_gradient(name):
    x, where = spoiled_rows()
    x, weights = leaf(x), leaf(where.numpy() * (0.5 + abs(sample(X.shape, seed=2))))
    of_x, of_weights = gradients_of(TABLE[name].results(x, 1, weights=weights), x, weights)
    assert of_x.isfinite().all() and not of_x[~where].any()
    assert of_weights[where].isfinite().all()


@pytest.mark.parametrize("name", ["mean", "var", "logsumexp"])
def test_a_weight_that_is_left_out_has_no_gradient(name):
    x, where = spoiled_rows()
    x, weights = leaf(x), leaf(np.where(where, 0.5 + abs(sample(X.shape, seed=2)), nan))
    results = TABLE[name].results(x, 1, where=where, weights=weights)
    for gradient in gradients_of(results, x, weights):
        assert gradient.isfinite().all() and not gradient[~where].any()


def test_keywords_compile_into_one_graph():
    def function(x, weights, where):
        return (
            tr.var(x, 1, where=where, weights=weights),
            tr.softmax(x, 1, where=where),
            tr.max(x, 1, where=where, initial=0.25),
            tr.sum(x.float(), 1, dtype=torch.float64),
        )

    leaves = leaf(X), leaf(0.5 + abs(sample(100, seed=2)))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    found, expected = (each(*leaves, torch.from_numpy(SOME)) for each in (compiled, function))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(
        gradients_of(found, *leaves), gradients_of(expected, *leaves), rtol=1e-13, atol=1e-13
    )
