"""Nothing is read outside an array, and little is allocated."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from shapes import LAYOUTS
from table import TABLE, check, sample
from test_layouts import EVERY_MECHANISM, EXOTIC
from values import kinds_for, selection, values, weights_of
from views import fenced

import tvm_reduce as tr


@pytest.mark.parametrize("name", EVERY_MECHANISM)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_arrays_that_touch_an_unreadable_page(name, dtype):
    small = [
        ((rows, n), axis) for rows in (1, 5, 37) for n in (1, 2, 3, 7, 17, 65) for axis in (0, 1)
    ]
    for shape, axis in [*LAYOUTS.values(), *small]:
        for at_end in (False, True):
            check(name, fenced(sample(shape, dtype), at_end), axis)


@pytest.mark.core
@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_conditional_passes_beside_an_unreadable_page(name, dtype):
    """Rescaling and recentring passes have loops, and so tails, of their own."""
    rng = np.random.default_rng(0)
    layouts = [((5,), 0), ((1, 67), 1), ((3, 4, 7), (0, 2)), ((3, 2051), 1), ((9, 301), 1)]
    layouts += [LAYOUTS[each] for each in ("rows", "short rows", "columns", "narrow columns")]
    for shape, axis in layouts:
        for kind in kinds_for(name):
            x = values(rng, name, shape, dtype, kind)
            for at_end in (False, True):
                operands = TABLE[name].usual_operands(x, axis)
                operands = {key: fenced(each, at_end) for key, each in operands.items()}
                with np.errstate(over="ignore"):  # A running variance may not fit its dtype.
                    check(name, fenced(x, at_end), axis, **operands)


@pytest.mark.parametrize("shape", [(5, 3), (37, 3), (9, 17), (3, 4099), (9001, 3)])
def test_parameters_and_out_that_end_at_an_unreadable_page(shape):
    x = sample(shape)
    weight, bias = (fenced(sample(shape[1], seed=seed), True) for seed in (1, 2))
    out = fenced(x, True)
    for function in (tr.layer_norm, tr.affine_channel):
        np.testing.assert_array_equal(function(x, weight, bias, out=out), function(x, weight, bias))
    for axis in (0, 1):
        np.testing.assert_array_equal(
            tr.var(x, axis, out=fenced(tr.sum(x, axis), True)), tr.var(x, axis)
        )


def extra_bytes(call):
    call()
    tracemalloc.start()
    try:
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        return peak - np.asarray(result).nbytes - np.ma.getmask(result).nbytes
    finally:
        tracemalloc.stop()


SHAPES = [
    ((8_000_000,), None),
    ((2_000_000, 4), 1),
    ((2_000_000, 4), 0),
    ((4, 2_000_000), 0),
    ((4, 2_000_000), 1),
    ((40, 50_000, 4), (0, 2)),
    ((2, 500, 2, 500, 2, 2, 2), (0, 2, 4, 6)),
]


@pytest.mark.parametrize(
    "function", [tr.var, tr.nanmean, tr.argmax, tr.softmax, tr.layer_norm, tr.normalize]
)
def test_a_call_allocates_little_beyond_its_result(function):
    base = np.resize(sample(1001), 8_000_000)
    views = [(base.reshape(shape), axis) for shape, axis in SHAPES]
    views += [
        (view(base.reshape(2000, 4000)), axis)
        for view in (lambda x: x[:, 5:], *EXOTIC.values())
        for axis in (0, 1, None)
    ]
    for x, axis in views:
        assert (
            extra_bytes(lambda x=x, axis=axis: function(x, axis=axis)) <= x.nbytes / 100 + 2**20
        ), (x.shape, axis)


def every_third(x):
    return np.resize([True, False, False], x.shape)


WITH_KEYWORDS = {
    "where": lambda x: (tr.var, x, {"where": ~every_third(x)}),
    "broadcast where": lambda x: (tr.softmax, x, {"where": ~every_third(x[..., :1])}),
    "weights": lambda x: (tr.mean, x, {"weights": np.abs(x)}),
    "broadcast weights": lambda x: (tr.var, x, {"weights": np.abs(x[:1])}),
    "integer weights": lambda x: (tr.mean, x, {"weights": every_third(x).astype("int8")}),
    "wider weights": lambda x: (tr.mean, x, {"weights": np.ones(x.shape[-1])}),
    "initial": lambda x: (tr.max, x, {"where": every_third(x), "initial": 0}),
    "dtype": lambda x: (tr.var, x, {"dtype": "float64"}),
    "masked x": lambda x: (tr.var, np.ma.array(x, mask=every_third(x)), {}),
    "masked x of a map": lambda x: (tr.softmax, np.ma.array(x, mask=every_third(x)), {}),
    "masked x of an index": lambda x: (tr.argmax, np.ma.array(x, mask=every_third(x)), {}),
    "masked x and where": lambda x: (tr.mean, np.ma.masked_greater(x, 1), {"where": x > -1}),
    "masked weights": lambda x: (tr.mean, x, {"weights": np.ma.masked_less(x, 0)}),
    "NaN skipped by an index": lambda x: (tr.nanargmax, x, {}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", WITH_KEYWORDS)
def test_keywords_and_masks_allocate_little(kind):
    base = np.resize(sample(1001), 8_000_000)
    for shape, axis in SHAPES:
        function, x, keywords = WITH_KEYWORDS[kind](base.reshape(shape))
        call = partial(function, x, axis=axis, **keywords)
        assert extra_bytes(call) <= x.nbytes / 100 + 2**20, (shape, axis)


@pytest.mark.parametrize(
    ("name", "keyword"), [("var", "where"), ("var", "weights"), ("softmax", "where")]
)
def test_keywords_that_touch_an_unreadable_page(name, keyword):
    rng = np.random.default_rng(0)
    small = [((rows, n), axis) for rows in (1, 37) for n in (3, 17, 65) for axis in (0, 1)]
    for shape, axis in [*LAYOUTS.values(), *small]:
        for at_end in (False, True):
            own = selection(rng, shape) if keyword == "where" else weights_of(rng, shape, "float32")
            check(name, sample(shape), axis, **{keyword: fenced(own, at_end)})


def test_cross_entropy_holds_few_losses():
    x, target = np.zeros((3_000_000, 2), "float32"), np.zeros(3_000_000, "int64")
    assert extra_bytes(lambda: tr.cross_entropy(x, target)) <= x.nbytes / 100 + 2**20


def test_a_large_read_only_map_is_reduced_in_place(tmp_path):
    shape = (1024, 1024, 1024)
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(4 * 2**30 - 4)
        file.write(np.float32(1024).tobytes())
    x = np.memmap(tmp_path / "sparse", "float32", "r", shape=shape)
    for axis in (0, 1, 2):
        assert tr.var(x, axis)[-1, -1] == 1023
        assert extra_bytes(lambda axis=axis: tr.var(x, axis)) <= x.nbytes / 100 + 2**20


def test_every_public_function_is_in_the_table():
    others = {
        "Moments",
        "explain",
        "get_num_threads",
        "load",
        "record",
        "set_num_threads",
        "vector_norm",
    }
    assert set(tr.__all__) - others <= {name.split()[0] for name in TABLE}
