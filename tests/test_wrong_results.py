"""Calls on ordinary input that once gave a wrong result or crashed, each with its right value."""

import math

import astropy.units
import dask.array as da
import netCDF4
import numpy as np
import pytest
import torch
import xarray
from astropy.utils.masked import Masked
from table import assert_close, check, sample, standardized
from test_memory import extra_bytes, fenced
from torch.nn import functional

import tvm_reduce as tr


def gradient(function, x, upstream=None):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream)[0]


def test_a_cut_that_leaves_one_element_over():
    x = sample((1, 3, 73, 73), "float64")
    exact = standardized(x.astype(np.longdouble), (0, 2, 3))
    out = tr.batch_norm(x, training=True, out=np.full_like(x, np.nan))
    assert_close(out, exact, np.maximum(1, abs(exact)))
    check("softmax", sample((3, 8193)), 1)


def test_a_gradient_whose_cut_leaves_one_element_over():
    x, upstream = (torch.tensor(sample((1, 5, 65, 65), seed=seed)) for seed in (0, 1))
    found = gradient(lambda x: tr.batch_norm(x, training=True), x, upstream)
    exact = gradient(
        lambda x: functional.batch_norm(x, None, None, training=True), x.double(), upstream.double()
    )
    assert (found - exact).abs().max() <= 5e-6 * exact.abs().max()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_targets_of_any_dtype_beside_long_rows(dtype):
    target = np.array([0, 128255], dtype)
    losses = tr.cross_entropy(np.zeros((2, 128256), "float32"), target, reduction="none")
    np.testing.assert_allclose(losses, [math.log(128256)] * 2, rtol=1e-5)


def test_a_merge_that_is_cut_again():
    assert tr.nansum(np.ones((1_000_000, 10)), 0).tolist() == [1e6] * 10


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "bool"])
def test_minmax_of_unsigned_types(dtype):
    x = np.array([0, 7, 255]).astype(dtype)
    assert tr.minmax(x) == (0, x[-1])
    low, high = tr.minmax(np.stack([x, x[::-1]]), 0)
    assert (low.tolist(), high.tolist()) == ([0, x[1], 0], [x[2], x[1], x[2]])


def test_rescaling_reads_nothing_past_the_end():
    x = fenced(np.float32([1e10, 2e10, 3e10, 4e10, 5e10]), True)
    assert tr.var(x) == pytest.approx(2e20, rel=5e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("rows", [50, 70_000])
@pytest.mark.parametrize(("dtype", "wide"), [("bfloat16", "float32"), ("float32", "float64")])
def test_losses_into_a_wider_out(reduction, rows, dtype, wide):
    x, target = sample((rows, 7), dtype), np.arange(rows) % 7
    exact = functional.cross_entropy(
        torch.tensor(x.astype("float64")), torch.tensor(target), reduction=reduction
    ).numpy()
    out = tr.cross_entropy(x, target, reduction=reduction, out=np.empty(exact.shape, wide))
    assert_close(out, exact, np.maximum(exact, 0.1))  # The reference drops tiny terms.


def test_integers_into_a_float_out():
    assert tr.sum(np.full(8, 17 * 10**17), out=np.empty(())) == 1.36e19
    assert tr.nansum(np.full(8, 17 * 10**17), out=np.empty((), "float32")) == np.float32(1.36e19)
    assert tr.prod(np.full(7, 1024), out=np.empty(())) == 2.0**70


def test_one_half_type_into_the_other_is_rounded_once():
    assert tr.sum(np.array([256, 1], "bfloat16"), out=np.empty((), "float16")) == 257
    assert tr.sum(np.float16([6e4, 6e4]), out=np.empty((), "bfloat16")) == 119_808


def test_a_bad_target_leaves_out_unwritten():
    out = np.full(3, 7, "float32")
    with pytest.raises(IndexError, match="target 5"):
        tr.cross_entropy(np.zeros((3, 5), "float32"), [0, 1, 5], reduction="none", out=out)
    assert out.tolist() == [7, 7, 7]


MASKED = Masked(np.array([2.0, 4, 900]), [False, False, True])
KILOMETRES = np.array([1.0, 2]) * astropy.units.km


@pytest.mark.parametrize(
    ("x", "advice"),
    [
        (MASKED, "filled"),
        ([MASKED, MASKED], "filled"),
        ([[np.ma.array([1.0, 900], mask=[0, 1])]], "filled"),
        ([1.0, np.ma.masked], "filled"),
        (KILOMETRES, "unit km.*value"),
        ((KILOMETRES, KILOMETRES), "unit km.*value"),
        (xarray.DataArray(KILOMETRES), "unit km.*value"),
    ],
)
def test_a_mask_or_unit_is_never_dropped(x, advice):
    for call in (tr.mean, tr.Moments().update, lambda weight: tr.rms_norm(np.ones(2), weight)):
        with pytest.raises(TypeError, match=advice):
            call(x)


def test_a_label_is_not_a_unit():
    assert tr.mean(xarray.DataArray([2.0, 4], attrs={"units": "K"})) == 3


def test_fill_values_are_never_averaged(tmp_path):
    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("time", 3)
        variable = file.createVariable("depth", "f4", "time", fill_value=900)
        variable.units = "m"
        variable[:2] = [2, 4]
        with pytest.raises(TypeError, match="filled"):
            tr.mean(variable)
        assert tr.nanmean(variable[...].filled(np.nan)) == 3
        variable[2] = 6
        assert tr.mean(variable) == 4


@pytest.mark.parametrize("function", [tr.mean, tr.argmax, tr.softmax])
@pytest.mark.parametrize("chunks", [10, 40])
def test_dask_blocks_that_differ_from_their_metadata(function, chunks):
    x = da.full(40, 280.5, chunks=chunks)
    with pytest.raises(ValueError, match=r"block of x has shape .* x\.chunks says"):
        function(x.map_blocks(lambda block: block[::2], dtype=x.dtype)).compute()
    with pytest.raises(TypeError, match=r"dtype float64, which x\.dtype, int16, cannot hold"):
        function(x.map_blocks(np.copy, meta=np.empty(0, "int16"))).compute()
    narrower = x.map_blocks(np.float32, meta=np.empty(0))
    np.testing.assert_array_equal(function(narrower).compute(), function(x).compute(), strict=True)


@pytest.mark.parametrize("classes", [1000, 400_000])
def test_the_gradient_of_a_confident_prediction(classes):
    x = torch.zeros(1, classes)
    x[0, 7] = 25
    found = gradient(lambda x: tr.cross_entropy(x, torch.tensor([7])), x)
    others = (classes - 1) * math.exp(-25)
    assert found[0, 7].item() == pytest.approx(-others / (1 + others), rel=1e-5, abs=0)


def test_the_gradient_of_a_layer_norm_over_one_element():
    x, upstream = (torch.tensor(sample((1000, 1), seed=seed)) for seed in (0, 1))
    weight = torch.tensor([1.3])
    assert not gradient(lambda x: tr.layer_norm(x, weight, eps=1e-12), x, upstream).any()


@pytest.mark.parametrize("shape", [(30, 7), (5, 700), (3, 300_000), (100_000, 3)])
@pytest.mark.parametrize("function", [tr.layer_norm, tr.batch_norm])
def test_a_constant_in_a_norms_upstream_gradient_does_not_cancel(function, shape):
    x = torch.tensor(sample(shape)) * 1e-6
    noise = torch.tensor(sample(shape, seed=1)).round() / 1024
    options = {"eps": 1e-12} | ({"training": True} if function is tr.batch_norm else {})
    found = gradient(lambda x: function(x, **options), x, noise + 1000)
    axis, wide = int(function is tr.layer_norm), x.double()
    exact = gradient(
        lambda x: (x - x.mean(axis, True)) / (x.var(axis, False, True) + 1e-12).sqrt(),
        wide,
        noise.double(),
    )
    assert (found - exact).abs().max() <= 5e-6 * exact.abs().max()


@pytest.mark.parametrize("length", [5, 300_000])
@pytest.mark.parametrize(
    "function",
    [tr.softmax, tr.log_softmax, lambda x: tr.cross_entropy(x, [0, 0], reduction="none")[:, None]],
)
def test_a_masked_row_that_nothing_uses_has_no_gradient(function, length):
    x = torch.tensor(sample((2, length)))
    x[1] = -math.inf
    found = gradient(lambda x: function(x)[0, 0], x)
    assert found[0].isfinite().all() and found[0].any() and not found[1].any()


@pytest.mark.parametrize("order", [1.5, 0.7, 0.3, 40, -2])
def test_normalize_where_the_norm_overflows(order):
    result = tr.normalize(np.array([1.7e308, 1.7e308]), order)
    np.testing.assert_allclose(result, [2 ** (-1 / order)] * 2, rtol=1e-13)


def test_losses_go_straight_into_out():
    x, target = np.zeros((4_000_000, 2), "float32"), np.zeros(4_000_000, "int64")
    out = np.empty(len(x), "float32")
    extra = extra_bytes(lambda: tr.cross_entropy(x, target, reduction="none", out=out)[:0])
    assert extra <= x.nbytes / 100 + 2**20
    np.testing.assert_allclose(out, math.log(2), rtol=1e-5)


@pytest.mark.parametrize("tracked", [False, True])
def test_training_on_a_million_channels_holds_few_statistics(tracked):
    x = np.repeat(np.float32([[1], [3]]), 1_000_000, 1)
    out = np.empty_like(x)
    running = np.zeros_like(x) if tracked else (None, None)
    extra = extra_bytes(
        lambda: tr.batch_norm(x, *running, training=True, momentum=0.5, eps=0, out=out)[:0]
    )
    assert extra <= x.nbytes / 100 + 2**20
    assert (out == [[-1], [1]]).all()
    assert not tracked or (running == 1.5).all()  # Two steps towards a mean and variance of 2.


def test_a_thread_with_the_documented_stack(python):
    """Python and the C library need some of the thread's stack too."""
    code = """
        import threading
        def work():
            for shape in ((3000, 40), (40, 3000), (2, 300_000)):
                x = np.resize([1e200, 3e200, 3e200, 1e200, 1e200], shape)
                for dtype in ("float64", "float32"):
                    x = (x if dtype == "float64" else x * 1e-170).astype(dtype)
                    for axis in (0, 1):
                        tr.nanstd(x[::-1, ::2], axis)
                        tr.batch_norm(x, training=True, channel_axis=axis)
            print("done")
        threading.stack_size(160 << 10)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    assert python(code) == "done"
