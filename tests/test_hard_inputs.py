"""Inputs on which widely used libraries have given wrong results."""

import math
from fractions import Fraction

import numpy as np
import pytest
from machine import deciding
from shapes import LAYOUTS
from table import FLOATS, TABLE, assert_close, check, sample

import tvm_reduce as tr

inf, nan = math.inf, math.nan


def f32(*values):
    return np.array(values, "float32")


def close(result, expected, slack=1):
    expected = np.asarray(expected, np.longdouble)
    assert_close(result, expected, np.abs(expected), slack)


def test_partial_results_merge_before_the_root(restore_threads):
    tr.set_num_threads(2)
    assert tr.vector_norm(np.ones(40_000, "float32")) == 200
    assert tr.vector_norm(np.ones(4_000_000, "float32")) == 2000


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_drift(dtype):
    value = np.dtype(dtype).type(0.001)
    x = np.full(10**8, value)
    close(tr.vector_norm(x), np.longdouble(value) * 10**4)
    for columns in (2, 100, 1000):
        close(tr.mean(x.reshape(-1, columns), 0), np.full(columns, value))
    close(tr.mean(x.reshape(-1, 10, 20), (0, 2)), np.full(10, value))


def test_no_drift_down_columns():
    assert tr.mean(np.ones((2 * 10**7, 2), "float32"), 0).tolist() == [1, 1]
    assert tr.std(np.tile(f32(100, -100), (10**6, 1)), 0).tolist() == [0, 0]


def test_no_drift_by_layout():
    x = sample((4, 2, 256, 256), offset=1000)
    for each in (x, np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)):
        check("batch_norm_stats", each, (0, 2, 3))
        close(tr.batch_norm_stats(each).mean, x.astype("float64").mean((0, 2, 3)))


def test_no_drift_in_a_long_row():
    x = np.full(2**20, -10, "float32")
    x[0] = 0
    assert check("log_softmax", x, 0)[0] == pytest.approx(-3.8837, abs=1e-4)


@pytest.mark.parametrize("name", ["sum", "norm 2", "var", "layer_norm"])
def test_no_drift_in_the_longest_medium_rows(name):
    """Each later term is just under half a unit in the last place of the first."""
    with deciding(rows=4):
        for length in (*range(250, 275), 508, 513, 769, 1015, 1016, 1017):
            small = 0.99 * 2 ** (-24 if name == "sum" else -12)
            x = np.full((9, length), small, "float32")
            x[:, :8] = 1
            x[:, 1::2] *= 1 if name == "sum" else -1
            check(name, x, 1)
            check(name, sample(x.shape, offset=1), 1)


@pytest.mark.parametrize("name", ["var", "layer_norm plain", "norm 2", "argmax"])
def test_one_column_in_doubt_among_many(name):
    for column in (0, 31, 32, 63, 64, 290, 299):
        for factor in (1e25, 1e-25, nan):
            x = sample((70, 300), offset=1)
            x[:, column] *= factor
            check(name, x, 0)


@pytest.mark.parametrize("scale", [1e-9, 1e-11, 1e-13, 1e-15, 1e-17, 1e-19])
def test_dead_channels_whose_pivot_is_poor(scale):
    """An outlier in the sample makes the pivot 0, however little the other elements vary."""
    for spread in (0.3, 0.03, 1e-3, 1e-6):
        x = (1 + spread * sample((48, 200), "float64")) * scale
        for row in (0, 1, 2):
            for factor in (1, 12):
                x[row] *= factor
                check("var", x.astype("float32"), 0)
                check("var", np.ascontiguousarray(x.T, "float32"), 1)
            x[row] /= 12


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factors_that_cancel_in_turn_overflow_in_no_lane(dtype):
    for shape in ((1, 2048), (9, 200), (9, 500), (9, 1000)):
        assert (tr.prod(np.tile(np.array([2, 0.5], dtype), shape), 1) == 1).all()


def test_nothing_overflows_on_the_way():
    close(tr.vector_norm(f32(3e20, 4e20)), 5e20)
    close(tr.vector_norm(f32(10, 20), 40), 20)
    close(tr.mean(f32(3e38, 3e38, 3e38)), 3e38)
    close(tr.sum(f32(3e38, 3e38, -3e38)), 3e38)
    close(tr.cross_entropy(np.float32([[3e38, -3e38], [0, 0]]), [1, 0]), 3e38)
    close(tr.cross_entropy(np.tile([1e308, -1e308], (100_000, 1)), np.arange(100_000) % 2), 1e308)
    assert not tr.normalize(f32(0, 0), eps=1e-50).any()
    assert tr.sum(np.float16([6e4, 6e4]), out=np.zeros(())) == 120_000
    close(tr.vector_norm(np.full(4, 1e200)), 2e200)
    close(tr.vector_norm(np.full(4, 1e-200)), 2e-200)
    close(
        tr.vector_norm(np.full(4, 1e-300), 0.002),
        np.longdouble(1e-300) * np.longdouble(4) ** (1 / np.longdouble(0.002)),
    )
    close(tr.layer_norm(f32(1, -1, 2, -2) * 1e30), np.array([1, -1, 2, -2]) / 2.5**0.5)
    close(tr.batch_norm(f32(3e38)[None], f32(-3e38), f32(1e4), eps=0), [[6e36]])


@pytest.mark.core
@pytest.mark.parametrize("name", sorted(set(TABLE) - {"prod"}))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_scales_in_every_pattern(name, dtype):
    info = np.finfo(dtype)
    for shape, axis in list(LAYOUTS.values())[:-1]:
        x = sample(shape, dtype, name)
        for scale in (info.max / 64, info.max**0.6, info.tiny**0.6, info.tiny * 4):
            if math.prod(shape) < 50_000 or scale == info.max / 64 or scale == info.tiny**0.6:
                check(name, x * scale, axis)


@pytest.mark.parametrize(
    "name", ["var", "nanstd", "mean_var", "layer_norm", "norm 2", "norm 1.5", "sum"]
)
def test_parts_of_very_different_scales(name):
    for shape, axis in LAYOUTS.values():
        x = sample(shape, name=name).ravel()
        x[: x.size // 2] *= 1e-30
        check(name, (x * np.float32(1e18)).reshape(shape), axis)
        x[x.size // 2 :] = 0
        check(name, x.reshape(shape), axis)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", ["var", "nanvar", "mean_var", "layer_norm", "batch_norm training", "group_norm"]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_cancellation_in_any_pattern(name, dtype):
    for shape, axis in LAYOUTS.values():
        noise = sample(shape, dtype, name)
        check(name, noise * 0.005 + 100, axis)
        check(name, np.round(noise / 4) * np.spacing(noise.dtype.type(8e4)) + 8e4, axis)
        # Samples of these two say little about the mean.
        check(name, np.sort(noise, None).reshape(shape) ** 3 + 50, axis)
        check(
            name,
            np.where(np.arange(noise.size).reshape(shape) < 16, 1e4, noise * 1e-3 + 0.1).astype(
                dtype
            ),
            axis,
        )


def test_layer_norm_of_close_and_constant_values():
    close(tr.layer_norm(f32(80000, 80001, 80002, 80003), eps=0), np.array([-3, -1, 1, 3]) / 5**0.5)
    for value in (1234, 0.1, 1e30):
        assert not tr.layer_norm(np.full(256, value, "float32")).any()


@pytest.mark.parametrize("centre", ["1.2", "1000000.2", "10000000.2"])
def test_nist_numerical_accuracy_sets(centre):
    """NumAcc2 to NumAcc4 of NIST's Statistical Reference Datasets, as float64 stores them."""
    middle, tenth = Fraction(centre), Fraction(1, 10)
    x = np.array([middle, *[middle - tenth, middle + tenth] * 500], "float64")
    stored = [Fraction(value) for value in x]
    mean = sum(stored) / len(x)
    close(tr.var(x, ddof=1), float(sum((value - mean) ** 2 for value in stored) / 1000))


def test_max_is_subtracted_first():
    close(tr.log_softmax(f32(1e8, 1e8)), [-math.log(2)] * 2)


def test_small_terms_are_kept():
    close(tr.logsumexp(np.array([0.0, -40])), math.exp(-40))
    close(tr.cross_entropy(f32(0, -40), 0), math.exp(-40))


def test_logsumexp_of_log_probabilities():
    for shape, axis in LAYOUTS.values():
        check("logsumexp", tr.log_softmax(sample(shape), axis) + np.float32(1e-3), axis)


@pytest.mark.parametrize("length", [100_001, 1_000_001])
def test_masked_blocks(length):
    x = np.full(length, -inf, "float32")
    x[length // 2] = 0
    np.testing.assert_array_equal(tr.log_softmax(x), x)
    np.testing.assert_array_equal(tr.softmax(x), x == 0)
    assert tr.logsumexp(x) == 0
    x[length // 2] = -inf
    assert np.isnan(tr.log_softmax(x)).all() and np.isnan(tr.softmax(x)).all()
    assert tr.logsumexp(x) == -inf


def test_halves_accumulate_wide():
    assert tr.vector_norm(np.array([600, 800], "float16")) == 1000
    assert tr.sum(np.ones((3000, 2), "float16"), 0).tolist() == [3000, 3000]
    assert (tr.log_softmax(np.zeros(70_000, "float16")) == np.float16(-11.156)).all()


def test_statistics_are_not_rounded_to_half():
    x = np.array([[1.3047], [0.8789]], "bfloat16")
    assert tr.batch_norm(x, training=True).ravel().tolist() == [1, -1]


def test_bfloat16_keeps_any_nan():
    scale = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], "uint32").view("float32")
    assert np.isnan(tr.affine_channel(np.ones((1, 3), "bfloat16"), scale, scale)).all()


@pytest.mark.parametrize("rest", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_bfloat16_rounds_to_nearest_even_down_to_subnormal_numbers(rest):
    wide = ((np.arange(1 << 16, dtype="uint32") << 16) + rest).view("float32")
    wide = wide[~np.isnan(wide)]
    for scale in (wide, np.random.default_rng(0).permutation(wide)):
        found = tr.affine_channel(
            np.ones((1, scale.size), "bfloat16"), scale, -np.zeros_like(scale)
        )
        with np.errstate(over="ignore"):
            assert found.tobytes() == scale.astype("bfloat16").tobytes()


def test_nan_is_not_dropped():
    assert np.isnan(tr.max(f32(nan, 1))) and np.isnan(tr.vector_norm(f32(nan, 1), inf))
    assert tr.argmin(f32(8, nan, 3, 1, 5)) == 1


def test_inf_stays_inf():
    assert tr.mean_var(f32(inf, 1)).mean == inf
    assert tr.mean_var(f32(3e38, 3e38, -inf)).mean == -inf


@pytest.mark.core
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_special_values_in_every_pattern(name, dtype):
    for shape, axis in list(LAYOUTS.values())[:-1]:
        for special in (nan, inf, -inf, 0):
            x = sample(shape, dtype, name)
            x.flat[[0, x.size // 3, -1]] = special
            if (name, special) != ("cross_entropy", inf):
                check(name, x, axis)


@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin"])
def test_slices_that_are_all_nan(name):
    for shape, axis in LAYOUTS.values():
        x = sample(shape, name=name)
        x.flat[: x.size * 2 // 3] = nan
        check(name, x, axis)
        check(name, np.full_like(x, nan), axis)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_ties_give_the_first_index(name):
    for shape, axis in LAYOUTS.values():
        x = np.sign(np.round(sample(shape) / 8))
        check(name, x, axis)
        check(name, np.asfortranarray(x), axis)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp_of_zero_is_exactly_one(dtype):
    assert (tr.softmax(sample((9, 1), dtype)) == 1).all()


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -110), ("float64", -760)])
def test_exp_over_its_whole_range(dtype, lowest):
    x = np.zeros((1_000_000, 2), dtype)
    x[:, 1] = np.linspace(lowest, 0, len(x))
    check("softmax", x + np.dtype(dtype).type(0.3), 1)


def test_strides_of_unit_axes_do_not_matter():
    x = sample((1, 500, 2)).transpose(1, 2, 0)
    for axis in (0, 1, 2, None):
        check("max", x, axis)


def test_out_with_strides():
    x, wide = sample((50, 30)), np.zeros((50, 60), "float32")
    tr.softmax(x, out=wide[:, ::2])
    np.testing.assert_array_equal(wide[:, ::2], tr.softmax(x))
    assert not wide[:, 1::2].any()


def test_more_elements_than_int32_counts():
    size = 2**31 + 1000
    x = np.zeros(size, "float16")  # Pages that are never written take no memory.
    x[[5, -3]] = 3, 4
    assert tr.vector_norm(x) == 5
    assert tr.argmax(x) == size - 3
    assert tr.argmax(x.reshape(-1, 8).T) == 5 * (size // 8) + size // 8 - 1
    assert tr.sum(x.reshape(-1, 8), 0).tolist() == [0, 0, 0, 0, 0, 7, 0, 0]
    scale = f32(2)
    tr.affine_channel(x[None, None], scale, scale, out=x[None, None])
    assert x[-4:].tolist() == [2, 10, 2, 2]
