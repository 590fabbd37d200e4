import os
import signal
import time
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


@pytest.mark.parametrize("dtype", ["uint8", "float16", "bfloat16", "float64"])
def test_other_dtypes_and_keepdims(dtype):
    x = np.arange(60).reshape(6, 10).astype(dtype)
    for function in (tr.sum, tr.var, tr.argmax):
        lazy = function(da.from_array(x, 4), 0, keepdims=True)
        np.testing.assert_allclose(
            lazy.compute().astype(float), function(x, 0, keepdims=True).astype(float), rtol=1e-13
        )


def test_empty_arrays_and_what_is_refused():
    assert tr.sum(da.ones((0, 3)), 0).compute().tolist() == [0, 0, 0]
    x = da.ones(10, chunks=5)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        tr.sum(x[x > 0])
    with pytest.raises(TypeError, match="masked"):
        tr.sum(da.ma.masked_less(x, 2))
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
        print(tr.sum(da.ones((0, 2)), 0).compute())
    """
    assert python(code, DASK_ARRAY__QUERY_PLANNING=True) == "[0. 0.]"
