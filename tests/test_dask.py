import os
import signal
import time
import tracemalloc
from functools import partial
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
from dask.distributed import Client, LocalCluster
from table import TABLE, assert_close, sample

import tvm_reduce as tr

EAGER_ONLY = (
    "cross_entropy",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "affine_channel",
    "batch_norm",
)
LAZY = [name for name in TABLE if name.split()[0] not in EAGER_ONLY]
CHUNKS = ((7, 0, 1, 12, *[2] * 10), (5, 6), (30, 0, 3))


def refuse_to_compute(*_, **__):
    raise AssertionError("computed too early")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LAZY)
@pytest.mark.parametrize(
    ("axis", "chunks"), [(0, CHUNKS), ((0, 2), CHUNKS), (None, CHUNKS), (1, (9, -1, 20))]
)
def test_lazy_results_are_as_accurate(name, axis, chunks):
    x, entry = sample((40, 11, 33), name=name, offset=1000 * ("var" in name)), TABLE[name]
    with dask.config.set(scheduler=refuse_to_compute):
        lazy = entry.call(da.from_array(x, chunks), axis)
    result, wide = lazy.compute(), x.astype(np.longdouble)
    assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype)
    assert result.dtype == entry.call(x, axis).dtype
    exact = entry.exact(wide, axis)
    assert_close(result, exact, entry.scale(wide, axis, exact), entry.slack)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float64"])
def test_other_dtypes_and_keepdims(dtype):
    x = np.arange(60).reshape(6, 10).astype(dtype)
    for function in (tr.sum, tr.var, tr.argmax):
        lazy = function(da.from_array(x, 4), 0, keepdims=True)
        np.testing.assert_allclose(
            lazy.compute().astype(float), function(x, 0, keepdims=True).astype(float), rtol=1e-13
        )


def lazy_and_eager(function, x, chunks, axis, **options):
    """The lazy call's results, and those of the same call on NumPy arrays."""
    with dask.config.set(scheduler=refuse_to_compute):
        lazy = function(da.from_array(x, chunks) if chunks else x, axis=axis, **options)
    eager = function(x, axis=axis, **dask.compute(options)[0])
    for each, expected in zip(*(r if isinstance(r, tuple) else [r] for r in (lazy, eager))):
        assert each.shape == expected.shape
        assert expected is np.ma.masked or each.dtype == expected.dtype
        yield each.compute(), expected


def assert_as_eager(function, x, chunks, axis, rtol=1e-12, **options):
    for found, expected in lazy_and_eager(function, x, chunks, axis, **options):
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
        found, expected = (np.ma.filled(each, 0).astype(float) for each in (found, expected))
        np.testing.assert_allclose(found, expected, rtol=rtol)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["sum", "nanmean", "nanstd", "logsumexp", "nancount", "softmax"])
@pytest.mark.parametrize(("axis", "chunks"), [((0, 2), CHUNKS), (1, (9, -1, 20))])
def test_masks_and_weights_are_as_accurate(name, axis, chunks):
    x, entry = sample((40, 11, 33), name=name, offset=1000 * ("std" in name)), TABLE[name]
    random = np.random.default_rng(1)
    options = {"where": random.random((40, 11, 1)) > 0.3}
    options["where"][:7] = options["where"][:, 4] = False  # Whole blocks, and whole slices.
    x[~options["where"][..., 0]] = np.nan
    if "weights" in entry.keywords:
        options["weights"] = (10 ** random.uniform(-10, 10, (11, 33))).astype("float32")
    lazy = options | {"where": da.from_array(options["where"], (13, 4, 1))}
    result = entry.call(da.from_array(x, chunks), axis, **lazy).compute()
    wide = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        exact = entry.exact(wide, axis, **options)
        assert_close(result, exact, entry.scale(wide, axis, exact, **options), entry.slack)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("chunks", [(4, 3), (-1, 3), None])
def test_operands_of_any_shape_and_chunks(chunks):
    x, random = sample((10, 7), "float64", offset=9), np.random.default_rng(2)
    for shape in ((), (1,), (7,), (10, 1), (10, 7)):
        weights, where = np.asarray(random.random(shape)), np.asarray(random.random(shape) < 0.8)
        for axis in (0, None):
            assert_as_eager(tr.mean, x, chunks, axis, weights=da.from_array(weights, 2))
            lazy_where = da.from_array(where, 6)
            assert_as_eager(tr.mean, x, chunks, axis, where=lazy_where, weights=weights.tolist())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("chunks", [(4, 3), (-1, 3)])
def test_initial_dtype_and_temperature(chunks):
    x, where = sample((10, 7), offset=9), np.arange(7) != 2
    large = np.arange(70).reshape(10, 7) + 2**60
    assert_as_eager(tr.nanmax, x, chunks, 0, where=where, initial=np.nan)
    assert_as_eager(tr.min, x, chunks, 0, initial=6)
    found = tr.max(da.from_array(large, chunks), 0, where=where, initial=2**60 + 67).compute()
    assert (found - 2**60).tolist() == [67, 67, 67, 67, 67, 68, 69]
    assert_as_eager(tr.mean, x, chunks, 0, dtype="float64")
    assert_as_eager(tr.mean, x, chunks, 0, weights=np.linspace(1, 2, 7) / 3)
    assert_as_eager(tr.sum, x * 800, chunks, 0, dtype="float16", rtol=2**-10)
    assert_as_eager(tr.sum, large, chunks, 0, dtype="int8")
    assert_as_eager(tr.softmax, x, chunks, 0, dtype="float64", temperature=0.7)


def test_only_a_slice_that_is_all_nan_has_no_index():
    x = np.array([[np.nan, np.nan, -np.inf, np.nan], [np.nan, 3, 1, 3]], "float32")
    assert tr.nanargmax(da.from_array(x, 1), 1).compute().tolist() == [2, 1]
    for chunks in (1, -1):
        lazy = tr.nanargmax(da.from_array(x, chunks), 0)
        with pytest.raises(ValueError, match="all-NaN"):
            lazy.compute()


def test_operands_are_not_expanded():
    x = da.broadcast_to(da.arange(4000.0, chunks=1000), (2000, 4000), chunks=(200, 1000))
    weights = np.broadcast_to(np.arange(4000.0) / 8, x.shape)
    where = da.arange(2000, chunks=700)[:, None] % 2 == 0
    for _ in range(2):  # The first loads the kernels.
        tracemalloc.start()
        result = tr.mean(x, where=where, weights=weights).compute(scheduler="synchronous")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result == pytest.approx((2 * 3999 + 1) / 3, rel=1e-13)
    assert peak < x.size / 2


@pytest.mark.sampled(2)
@pytest.mark.parametrize("chunks", [(4, 3), (-1, 3)])
def test_masked_blocks(chunks):
    values, mask = sample((10, 7), "float64", offset=9), np.tri(10, 7, dtype=bool)
    x, weights = np.ma.array(values, mask=mask), np.ma.masked_equal(np.arange(7.0) + 1, 4)
    for function in (tr.sum, tr.argmax, tr.softmax, partial(tr.mean_var, ddof=1)):
        assert_as_eager(function, x, chunks, 0)
    assert_as_eager(tr.sum, values, chunks, 0, weights=weights)
    assert_as_eager(tr.sum, x, None, 0, weights=da.from_array(np.arange(10.0)[:, None], 3))
    assert_as_eager(tr.sum, x, chunks, None, weights=da.from_array(weights, 2), where=values > 8)
    assert tr.sum(da.from_array(x, chunks)[:, 0]).compute() is np.ma.masked


def test_empty_arrays_and_what_is_refused():
    assert tr.sum(da.ones((0, 3)), 0).compute().tolist() == [0, 0, 0]
    assert tr.max(np.ones((0, 2)), 0, where=da.ones(2) > 0, initial=4).compute().tolist() == [4, 4]
    x = da.ones(10, chunks=5)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        tr.sum(x[x > 0])
    with pytest.raises(ValueError, match=r"where.compute_chunk_sizes"):
        tr.sum(x, where=x[x > 0] > 0)
    with pytest.raises(TypeError, match="meta"):
        tr.sum(x.map_blocks(np.ma.masked_invalid, meta=np.empty(0))).compute()
    with pytest.raises(ValueError, match="does not broadcast"):
        tr.sum(x, weights=da.ones(5))
    with pytest.raises(TypeError, match="bool"):
        tr.sum(x, where=x)
    with pytest.raises(TypeError, match="cannot hold"):
        tr.mean(x, dtype="int32")
    with pytest.raises(ValueError, match="a block of weights"):
        tr.sum(x, weights=x.map_blocks(lambda block: block[:1], meta=np.empty(0))).compute()
    with pytest.raises(TypeError, match="Dask"):
        tr.layer_norm(x)


@pytest.mark.parametrize("chunks", [None, {"time": 7}])
def test_xarray(chunks):
    data = xarray.DataArray(
        sample((30, 4, 5), "float64"), dims=("time", "y", "x"), coords={"y": range(4)}
    )
    data = data.chunk(chunks) if chunks else data
    for dim in ("time", ("time", "x"), None):
        result = data.reduce(tr.var, dim, ddof=1)
        assert dask.is_dask_collection(result) == bool(chunks)
        xarray.testing.assert_allclose(result, data.var(dim, ddof=1), rtol=1e-12)
    xarray.testing.assert_allclose(data.reduce(tr.vector_norm, "x", ord=1), abs(data).sum("x"))


def slow_block(block_id):
    time.sleep(0.05)
    return np.arange(500_000.0) + 500_000 * block_id[0]


@mock.patch.dict(os.environ)  # Dask sets thread limits there.
def test_a_cluster_survives_the_loss_of_a_worker():
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "1GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        x = da.map_blocks(slow_block, chunks=((500_000,) * 200,), meta=np.empty(0))
        assert tr.var(x[:4_000_000]).compute() == pytest.approx((4e6**2 - 1) / 12, rel=1e-13)
        victim = min(client.run(os.getpid).values())
        future = client.compute(tr.var(x))
        time.sleep(1.5)
        assert not future.done()
        os.kill(victim, signal.SIGKILL)
        assert future.result(timeout=200) == pytest.approx((1e16 - 1) / 12, rel=1e-13)


def test_blocks_start_no_threads_of_their_own(python):
    code = """
        import os, dask.array as da
        x = da.ones((4000, 1000), chunks=(2000, 1000))
        tr.var(np.ones(3))
        before = len(os.listdir('/proc/self/task'))
        tr.var(x).compute(scheduler='synchronous')
        print(len(os.listdir('/proc/self/task')) - before)
    """
    assert python(code) == "0"


def test_query_planning(python):
    code = """
        import dask, dask.array as da
        assert da.array_expr_enabled()
        x = np.random.default_rng(0).standard_normal((40, 11, 33), "float32")
        for chunks in ((7, 0, 33), (5, 6), 30), (1, -1, -1):
            for function in tr.var, tr.argmax, tr.softmax, tr.minmax:
                for axis in 1, (0, 2), None:
                    (found,) = dask.compute(function(da.from_array(x, chunks), axis))
                    np.testing.assert_allclose(found, function(x, axis), rtol=1e-5, strict=True)
        where, weights = x[:, :1] > 0, np.abs(x[0])
        for own in x, da.from_array(x, 9):
            found = tr.nanstd(own, 0, where=da.from_array(where, 5), weights=weights).compute()
            expected = tr.nanstd(x, 0, where=where, weights=weights)
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        print(tr.sum(da.ones((0, 2)), 0).compute())
    """
    assert python(code, DASK_ARRAY__QUERY_PLANNING=True) == "[0. 0.]"
