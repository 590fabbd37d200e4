"""The accessor, against xarray's own methods."""

import tracemalloc

import dask
import numpy as np
import pytest
import scipy.special
import xarray as xr

import tvm_reduce.xarray  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::FutureWarning")
SHARED = ("sum", "prod", "mean", "var", "std", "max", "min", "count")
WEIGHTED = ("sum", "mean", "var", "std")
MAP = ("lat", "lon")
LABELS = {"time": np.arange(6) * 10, "lat": np.linspace(-60, 60, 4), "lon": np.arange(5.0)}


def labelled(*dims, seed):
    values = np.random.default_rng(seed).uniform(0.5, 2, [len(LABELS[dim]) for dim in dims])
    return xr.DataArray(values, {dim: LABELS[dim] for dim in dims}, dims)


def field():
    """With a gap, and a place that has no values at all."""
    data = labelled("time", *MAP, seed=0).rename("sst").assign_attrs(units="K")
    data[2, 1, 1] = data[:, 3, 4] = np.nan
    return data.assign_coords(height=2.0, depth=labelled(*MAP, seed=1), year=("time", range(6)))


def mask():
    """Transposed, and with a latitude that is left out whole."""
    kept = labelled("lon", "lat", seed=2) > 0.9
    kept[:, 2] = False
    return kept


def dataset(**others):
    variables = {"sst": field(), "area": field()[2].drop_vars(["time", "year"]), "level": 3}
    return xr.Dataset(others | variables, attrs={"title": "ocean"})


def bounds(**options):
    days = xr.date_range("2001-01-01", periods=12, **options).values
    return ("time", "side"), days.reshape(6, 2)


@pytest.fixture(params=["numpy", "dask"])
def backed(request):
    return lambda data: data.chunk(time=4, lon=3) if request.param == "dask" else data


def lazily():
    def refuse(*_, **__):
        raise AssertionError("computed too early")

    return dask.config.set(scheduler=refuse)


def assert_same(found, expected):
    found = found.compute(scheduler="synchronous")
    xr.testing.assert_allclose(found, expected, rtol=1e-12, atol=0)
    # With the values out of the way, this compares names, attributes and coordinates.
    xr.testing.assert_identical(found.isnull(keep_attrs=True), expected.isnull(keep_attrs=True))
    if isinstance(found, xr.Dataset):
        assert list(found.dtypes.items()) == list(expected.dtypes.items())
    else:
        assert found.dtype == expected.dtype


@pytest.mark.parametrize("name", SHARED)
def test_dims_and_gaps(name, backed):
    for eager in (field(), dataset()):
        data = backed(eager)
        for dim in ("time", ["lon", "lat"], None, ..., []):
            for options in ({},) if name == "count" else ({}, {"skipna": False}):
                with lazily():
                    found = getattr(data.tr, name)(dim, **options)
                expected = getattr(eager, name)(dim, **options)
                assert dask.is_dask_collection(found) == dask.is_dask_collection(data)
                assert_same(found, expected)


@pytest.mark.parametrize("name", ["sum", "prod"])
@pytest.mark.parametrize("options", [{}, {"skipna": True}, {"skipna": False}])
def test_min_count(name, options, backed):
    for data in (field(), (field().fillna(1) * 3).astype("int64")):
        for min_count in (0, 1, 6, 7):
            found = getattr(backed(data).tr, name)("time", min_count=min_count, **options)
            assert_same(found, getattr(data, name)("time", min_count=min_count, **options))


def test_ddof_and_attributes():
    data = dataset()
    assert_same(data.tr.std("time", ddof=1), data.std("time", ddof=1))
    for each in (data, data["sst"]):
        for option in ("default", True, False):
            for keep in (None, True, False):
                with xr.set_options(keep_attrs=option):
                    found, expected = (x.mean("time", keep_attrs=keep) for x in (each.tr, each))
                assert_same(found, expected)


def test_unknown_dims():
    for data in (field(), dataset()):
        for dim in ("month", ["time", "month"]):
            with pytest.raises(ValueError, match="month"):
                data.tr.mean(dim)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_indices(name, backed):
    data = field().round()[:, :, :4]  # Ties show the order in which dimensions are searched.
    ours, theirs = getattr(backed(data).tr, name), getattr(data, name)
    for dim in ("time", None):
        assert_same(ours(dim), theirs(dim))
    assert_same(ours("time", skipna=False), theirs("time", skipna=False))
    for dim in (["lon", "time"], ["lat"], ...):
        found, expected = ours(dim), theirs(dim)
        assert list(found) == list(expected)
        assert_same(xr.Dataset(found), xr.Dataset(expected))
    whole = data.to_dataset().assign(label=("time", list("bdface")))
    assert_same(getattr(backed(whole).tr, name)("time"), getattr(whole, name)("time"))
    with pytest.raises(ValueError, match="dict"):
        getattr(whole.tr, name)(["time"])
    with pytest.raises(ValueError, match="NaN"):
        getattr(backed(field()).tr, name)("time").compute()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SHARED)
def test_where(name, backed):
    for data in (field(), dataset().drop_vars("level")):
        for dim in ("time", "lon", None):
            with lazily():
                found = getattr(backed(data).tr, name)(dim, where=mask())
            assert_same(found, getattr(data.where(mask()), name)(dim))


def test_what_where_leaves_out_is_no_gap(backed):
    data, kept = field(), mask()
    found = backed(data).tr.max("lon", where=kept, skipna=False)
    has_gap = (data.isnull() & kept).any("lon")
    assert_same(found, data.where(kept).max("lon").where(~has_gap))


def test_integers_with_nothing_left_become_nan(backed):
    data = (field().fillna(1) * -50).astype("int16")
    for name in ("max", "min"):
        found = getattr(backed(data).tr, name)("lon", where=mask())
        assert_same(found, getattr(data.where(mask()), name)("lon"))
    found = backed(data).tr.sum("lon", where=mask(), min_count=1)
    assert_same(found, data.where(mask()).astype(float).sum("lon", min_count=1))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", WEIGHTED)
def test_weights(name, backed):
    weights = labelled("lat", seed=3)
    for data in (field(), dataset().drop_vars("level")):
        for dim, options in ((MAP, {}), (None, {}), ("lat", {"skipna": False})):
            with lazily():
                found = getattr(backed(data).tr, name)(dim, weights=weights, **options)
            assert_same(found, getattr(data.weighted(weights), name)(dim, **options))
    found = getattr(backed(field()).tr, name)(MAP, weights=weights, where=mask())
    assert_same(found, getattr(field().where(mask()).weighted(weights), name)(MAP))


def test_operands_are_aligned_by_label(backed):
    data, weights = field(), labelled("lon", "lat", seed=4)
    for part in (weights[::-1], weights[1:4], weights[[4, 0], 1:], weights.drop_vars("lat")):
        assert_same(backed(data).tr.mean(MAP, weights=part), data.weighted(part).mean(MAP))
    assert_same(data[:, 1:].tr.mean(MAP, weights=weights), data[:, 1:].weighted(weights).mean(MAP))
    with pytest.raises(ValueError, match="lat"):
        data.tr.mean(weights=weights.drop_vars("lat")[:, 1:])
    with xr.set_options(arithmetic_join="exact"), pytest.raises(ValueError, match="exact"):
        data.tr.mean(weights=weights[1:])


@pytest.mark.parametrize("chunks", [None, {"lat": 3, "region": 1}])
def test_operands_with_dimensions_of_their_own(chunks, backed):
    regions = xr.concat([mask(), ~mask()], "region").assign_coords(region=["sea", "land"])
    weights = regions * labelled("lat", seed=5)
    given = [each.chunk(chunks) if chunks else each for each in (regions, weights)]
    for data in (field(), dataset()):
        with lazily():
            masked = backed(data).tr.sum(MAP, where=given[0], min_count=1)
            weighted = backed(data).tr.mean(MAP, weights=given[1])
        assert dask.is_dask_collection(weighted) == bool(chunks or backed(data).chunks)
        assert_same(masked, data.where(regions).sum(MAP, min_count=1))
        assert_same(weighted, data.weighted(weights).mean(MAP))
    assert_same(field().tr.sum(weights=given[1]), field().weighted(weights).sum())


def test_a_dimension_of_the_mask_replaces_a_scalar_coordinate():
    first, kept = field().drop_vars("year")[0], labelled("time", "lon", seed=11) > 1
    assert_same(first.tr.mean("lon", where=kept), first.where(kept).mean("lon"))


def test_bare_operands_line_up_with_the_last_dimensions():
    data, weights = field(), labelled("lat", seed=6)
    found = data.tr.mean(MAP, weights=weights.values[:, None], where=True)
    assert_same(found, data.weighted(weights).mean(MAP))
    with pytest.raises(TypeError, match="weights must be a DataArray"):
        dataset().tr.mean(weights=weights.values)


def test_missing_weights_are_refused():
    weights = labelled("lat", seed=7).where(lambda each: each["lat"] > 0)
    with pytest.raises(ValueError, match="missing values"):
        field().tr.mean(weights=weights)
    with lazily():
        result = field().tr.mean(weights=weights.chunk(2))
    with pytest.raises(ValueError, match="missing values"):
        result.compute()


def test_logsumexp_and_norms_skip_gaps(backed):
    data, weights = field(), labelled("time", seed=8)
    ours = backed(data).tr
    exact = data.fillna(-np.inf).reduce(scipy.special.logsumexp, "time")
    assert_same(ours.logsumexp("time"), exact)
    assert_same(ours.logsumexp("time", skipna=False), exact.where(data.notnull().all("time")))
    exact = np.log(np.exp(data).where(mask()).weighted(weights).sum("time"))
    assert_same(ours.logsumexp("time", weights=weights, where=mask()), exact)
    assert_same(ours.vector_norm("time"), np.sqrt((data**2).sum("time")))
    assert_same(ours.vector_norm("time", ord=0), data.count("time").astype(float))
    whole = dataset(label=("time", list("abcdef")), name=("lat", list("wxyz")))
    expected = whole.drop_vars("label").sum("time")
    assert_same(backed(whole).tr.vector_norm("time", ord=1), expected.assign(level=3.0))


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(
    "other",
    [
        bounds(),
        bounds(calendar="noleap"),
        ("time", np.arange(6).astype("timedelta64[s]")),
        ("time", list("bdface")),
        ("time", np.arange(6) * 1j),
    ],
    ids=["datetime", "cftime", "timedelta", "strings", "complex"],
)
def test_other_variables_fare_as_in_xarray(name, other):
    whole = dataset(other=other)
    for data, dim in ((whole, "time"), (whole, "lat"), (whole["other"], "time")):
        try:
            expected = getattr(data, name)(dim)
        except (TypeError, ValueError) as error:
            with pytest.raises(type(error)):
                getattr(data.tr, name)(dim)
        else:
            assert_same(getattr(data.tr, name)(dim), expected)


def test_time_bounds_do_not_spread_over_the_operands():
    data, area, days = dataset(bounds=bounds()), labelled("lat", seed=9), labelled("time", seed=10)
    found = data.tr.mean(MAP, weights=area, where=mask())
    xr.testing.assert_identical(found["bounds"], data.mean(MAP)["bounds"])
    found = data.tr.max("time", where=days > 1)
    xr.testing.assert_identical(found["bounds"], data.where(days > 1).max("time")["bounds"])
    assert "bounds" not in data.tr.mean("time", weights=days)
    with pytest.raises(TypeError, match="real numbers"):
        data["bounds"].tr.mean("time", weights=days)


def test_nothing_is_expanded_or_copied():
    data = xr.DataArray(np.ones((200, 100, 100)), {"lat": range(100)}, ("time", *MAP))
    regions = xr.DataArray(np.ones((3, 100), bool), dims=("region", "lon"))
    for _ in range(2):  # The first loads the kernels.
        tracemalloc.start()
        result = data.tr.mean(MAP, weights=data["lat"][10:90] + 0.5, where=regions)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < data.nbytes / 20
    np.testing.assert_allclose(result, np.ones((200, 3)), rtol=1e-13)
