"""`numpy.ma` arrays give the results and masks that `numpy.ma` gives."""

import netCDF4
import numpy as np
import pytest
from shapes import LAYOUTS
from table import TAKING_MASKS, check
from values import sample, selection, spoil

import tvm_reduce as tr


def masked_rows(name="", seed=0):
    """The rows have 0, 1, 2 and then more elements left. NaN and inf lie under the mask."""
    rng, x = np.random.default_rng(seed), sample((6, 100), name=name, seed=seed)
    shown = rng.permuted(np.arange(100) < np.array([0, 1, 2, 30, 99, 100])[:, None], axis=1)
    x[1:3] = sample((2, 100), seed=seed + 1)
    spoil(rng, x, shown)
    return np.ma.array(x, mask=~shown)


def as_numpy_gives(name, x, axis, **options):
    """In float64, and without the hidden values, which NumPy computes with."""
    clean = np.ma.array(x.filled(1), "float64", mask=x.mask)
    return getattr(np.ma, name)(clean, axis, **options)


def assert_same(found, expected):
    assert np.ma.isMA(found) == np.ma.isMA(expected)
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(np.ma.filled(found, 0), np.ma.filled(expected, 0), rtol=5e-6)


@pytest.mark.parametrize("name", TAKING_MASKS)
def test_every_op_on_a_masked_array(name):
    x = masked_rows(name)
    check(name, x, 1)
    check(name, x[1:], 1)  # nanargmax and nanargmin refuse the first row.


@pytest.mark.parametrize("name", ["mean", "argmax"])
def test_every_layout(name):
    rng = np.random.default_rng(0)
    for shape, axis in LAYOUTS.values():
        x, mask = sample(shape), selection(rng, shape)
        spoil(rng, x, ~mask)
        check(name, np.ma.array(x, mask=mask), axis)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin"]
)
@pytest.mark.parametrize("keepdims", [False, True])
def test_results_and_masks_are_numpys(name, keepdims):
    x = masked_rows()
    x = np.ma.array(np.abs(x.data), mask=x.mask)
    for part, axis in ((x, 1), (x.T, 0), (x[0], None), (x[3], None)):
        expected = as_numpy_gives(name, part, axis, keepdims=keepdims)
        assert_same(getattr(tr, name)(part, axis, keepdims=keepdims), expected)


@pytest.mark.parametrize("name", ["var", "std"])
@pytest.mark.parametrize("correction", [1, 2])
def test_too_few_elements_for_the_correction_are_masked(name, correction):
    x = masked_rows()
    expected = as_numpy_gives(name, x, 1, ddof=correction)
    assert_same(getattr(tr, name)(x, 1, correction=correction), expected)


def test_a_scalar_with_nothing_left_is_the_masked_constant():
    x = masked_rows()[0]
    for result in (tr.sum(x), tr.max(x), *tr.minmax(x), *tr.mean_var(x)):
        assert result is np.ma.masked


def test_a_result_that_equals_the_identity_is_not_masked():
    x = np.ma.array(np.float32([1, -1, -1, 5]), mask=[False, False, False, True])
    assert (tr.sum(x[:2]), tr.prod(x)) == (0, 1)
    assert tr.sum(x.reshape(2, 2), 1).tolist() == [0, -1]


def test_channel_statistics_of_a_masked_array():
    x = masked_rows()
    mean, var_sum = tr.batch_norm_stats(x, channel_axis=0)
    assert_same(mean, as_numpy_gives("mean", x, 1))
    assert_same(var_sum, as_numpy_gives("var", x, 1) * x.count(1))


def test_a_nan_that_is_not_masked_stays_in_view():
    x = masked_rows()
    x[3, 0] = np.nan
    for function in (tr.sum, tr.mean, tr.var, tr.max):
        result = function(x, 1)
        assert result.mask.tolist() == [True] + [False] * 5 and np.isnan(result[3])


@pytest.mark.parametrize("name", ["mean", "softmax", "argmax"])
def test_an_array_without_a_mask(name):
    check(name, np.ma.array(sample((6, 100))), 1)


@pytest.mark.parametrize("dtype", ["int16", "bool"])
def test_masked_integers(dtype):
    x = np.ma.array(sample((6, 100)).astype(dtype), mask=masked_rows().mask)
    for name in ("sum", "min", "argmin", "nanargmin"):
        check(name, x, 1)


@pytest.mark.parametrize("masked", ["x", "where", "weights", "x weights", "x where weights"])
def test_any_operand_may_be_masked(masked):
    rng = np.random.default_rng(0)
    arrays = {
        "x": sample((6, 100)),
        "where": sample(100, seed=1) > -1,
        "weights": np.abs(sample((6, 100), seed=2)),
    }
    arrays["weights"][1] = 0
    for name in masked.split():
        mask = rng.random(arrays[name].shape) < 0.3
        mask[0] = True
        spoil(rng, arrays[name], ~mask)
        arrays[name] = np.ma.array(arrays[name], mask=mask)
    check("mean", axis=1, **arrays)


def test_a_weighted_mean_is_numpys_average():
    x, weights = masked_rows(), np.abs(sample(100, seed=1))
    x = np.ma.array(np.abs(x.data), mask=x.mask)
    assert_same(tr.mean(x, 1, weights=weights), as_numpy_gives("average", x, 1, weights=weights))


def test_an_initial_stands_where_all_is_masked():
    assert check("max", masked_rows(), 1, initial=-9)[0] == -9


def test_softmax_masks_nothing_for_where():
    where = sample(100, seed=1) > -1
    assert not check("softmax", masked_rows(), 1, where=where)[-1].mask.any()


def test_out_must_be_able_to_take_the_mask():
    x, out = masked_rows(), np.ma.array(np.zeros(6, "float32"), mask=True)
    assert check("mean", x, 1, out=out) is out
    with pytest.raises(TypeError, match="out"):
        tr.mean(x, 1, out=out.data)


def test_a_result_has_a_mask_of_its_own():
    x = masked_rows()
    before = x.mask.copy()
    result = tr.softmax(x, 1)
    result[...] = np.ma.masked
    np.testing.assert_array_equal(x.mask, before)


@pytest.mark.parametrize(("stored", "step"), [("f4", None), ("i2", 1 / 64)])
def test_a_netcdf_variable_with_a_fill_value(tmp_path, stored, step):
    mask = masked_rows().mask
    with netCDF4.Dataset(tmp_path / "sea.nc", "w") as file:
        file.createDimension("lat", 6), file.createDimension("lon", 100)
        variable = file.createVariable("warmth", stored, ("lat", "lon"), fill_value=-9999)
        if step:
            variable.scale_factor = np.float32(step)
        variable[:] = np.ma.array(sample((6, 100), offset=15), mask=mask)
    with netCDF4.Dataset(tmp_path / "sea.nc") as file:
        variable = file["warmth"]
        for name in ("mean", "std", "min"):
            expected = as_numpy_gives(name, variable[:], 1)
            assert expected.mask[0]
            assert_same(getattr(tr, name)(variable[:], 1), expected)
        with pytest.raises(TypeError, match="would lose the mask"):
            tr.mean(variable, 1)
