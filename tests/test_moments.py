import io
import os
import pickle
import stat
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from table import assert_close, sample, variance

import tvm_reduce as tr

FORMAT_1 = Path(__file__).parent / "stored" / "moments-1.npz"


@settings(max_examples=30)
@given(
    cuts=st.lists(st.integers(0, 500), max_size=12),
    dtype=st.sampled_from(["float32", "float64"]),
    scale=st.sampled_from([1, 1e-25, 1e15]),
)
def test_any_split_gives_the_same_result(cuts, dtype, scale):
    x = sample((500, 3, 7), dtype, offset=1e4) * np.dtype(dtype).type(scale)
    halves = tr.Moments((0, 2)), tr.Moments((0, 2))
    for index, batch in enumerate(np.split(x, sorted(cuts))):
        halves[index % 2].update(batch)
    moments = halves[0].merge(halves[1])
    wide = x.astype(np.longdouble)
    deviation = np.sqrt(variance(wide, (0, 2)))
    assert moments.count == 3500
    assert moments.mean().dtype == "float64"
    assert_close(moments.mean().astype(dtype), wide.mean((0, 2)), wide.mean((0, 2)))
    assert_close(moments.std().astype(dtype), deviation, deviation)


def test_a_long_stream_does_not_drift():
    x, moments = np.tile([0.1, 0.7], 5000), tr.Moments()
    for value in x:
        moments.update(value)
    exact = variance(x.astype(np.longdouble), None)
    assert_close(moments.var(), exact, exact)


def weighted(x, weights):
    """The exact count, mean and variance down the columns. A weight of 0 leaves its element out."""
    weights = np.broadcast_to(weights, x.shape).astype(np.longdouble)
    x = np.where(weights == 0, 0, x).astype(np.longdouble)
    deviation = x - np.take_along_axis(x, weights.argmax(0)[None], 0)
    for _ in range(2):
        deviation = deviation - (weights * deviation).sum(0) / weights.sum(0)
    means = ((weights * each).sum(0) / weights.sum(0) for each in (x, deviation**2))
    return weights.sum(0), *means


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("how", ["skipna", "where", "weights", "masked"])
def test_a_stream_with_gaps(dtype, how, tmp_path):
    rng, x = np.random.default_rng(1), sample((300, 37), dtype, offset=1e3)
    used = rng.random(x.shape) < 0.6
    used[:, 0], used[:200, 1] = False, False
    weights = (used * (10 ** rng.uniform(-30, 30, x.shape) if how == "weights" else 1)).astype(
        dtype
    )
    x[~used] = np.nan
    halves = [tr.Moments(0, skipna=how == "skipna") for _ in range(2)]
    for turn, rows in enumerate(np.split(np.arange(300), [1, 2, 50, 51, 130, 280])):
        options = {"where": {"where": used[rows]}, "weights": {"weights": weights[rows]}}.get(
            how, {}
        )
        halves[turn % 2].update(
            np.ma.masked_invalid(x[rows]) if how == "masked" else x[rows], **options
        )
    halves[1].save(tmp_path / "state")
    moments = pickle.loads(pickle.dumps(halves[0])).merge(tr.Moments.load(tmp_path / "state"))
    with np.errstate(invalid="ignore"):
        exact = weighted(x, weights)
    assert moments.count.dtype == ("float64" if how == "weights" else "int64")
    assert moments.skipna == (how == "skipna")
    for found, own in zip((moments.count, moments.mean(), moments.var()), exact):
        assert_close(found.astype(dtype), own, own)


def test_counts_may_start_to_differ_later():
    moments = tr.Moments(0).update([[1.0, 2.0], [3.0, 6.0]])
    moments.update([[5.0, np.inf]], where=[True, False]).merge(moments)
    assert (moments.count.tolist(), moments.mean().tolist()) == ([6, 4], [3, 4])
    assert moments.var(correction=2).tolist() == [4, 8]
    assert np.isnan(moments.update([[1.0, 1.0]], weights=[[-1.0, 1.0]]).var()).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("weight", [0.1, 1e-300, 1e300])
def test_a_long_weighted_stream_does_not_drift(weight):
    x, moments = np.tile([1e-5, 7e-5], 3000), tr.Moments()
    for value in x:
        moments.update(value, weights=weight)
    for found, exact in zip((moments.count, moments.mean(), moments.var()), weighted(x, weight)):
        assert_close(found, exact, exact)


def test_the_state_is_all_the_memory_that_updates_take():
    frame, moments = sample((1, 512, 512)), tr.Moments(0)
    tr.Moments(0).update(frame)
    tracemalloc.start()
    for _ in range(64):
        moments.update(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 5 * 8 * frame.size + 2**20 and moments.count == 64


def test_a_refused_update_changes_nothing():
    moments = tr.Moments(0).update(np.ones((4, 3)))
    with pytest.raises(ValueError, match="where of shape"):
        moments.update(np.zeros((4, 3)), where=np.ones(4, bool))
    with pytest.raises(RuntimeError, match="weights needs a gradient"):
        moments.update(torch.zeros(4, 3), weights=torch.ones(3, requires_grad=True))
    assert moments.count == 4 and moments.mean().tolist() == [1, 1, 1]


def test_format_2_still_opens():
    moments = tr.Moments.load(FORMAT_1.with_name("moments-2.npz"))
    assert described(moments.update([[5.0, 50.0]])) == (0, 5, [3, 30], [2, 200])


def test_tensors_integers_and_no_data():
    moments = tr.Moments()
    assert moments.count == 0 and np.isnan(moments.mean()) and np.isnan(moments.var())
    moments.update(torch.tensor([1.0, 2.0])).update(np.array([3], "uint8")).merge(tr.Moments())
    assert (moments.count, moments.mean(), moments.var(correction=1)) == (3, 2, 1)


def test_a_batch_of_another_shape_changes_nothing():
    moments = tr.Moments(0).update(np.ones((4, 3)))
    with pytest.raises(ValueError, match="shape"):
        moments.update(np.ones((4, 2)))
    assert moments.count == 4 and moments.mean().tolist() == [1, 1, 1]


@pytest.mark.parametrize("axis", [None, 0, (0, 1)])
def test_save_load_and_pickle(tmp_path, axis):
    x = sample((20, 4, 3))
    moments = tr.Moments(axis).update(x).update(x * 2).update(x + 1)
    moments.save(tmp_path / "state")
    for restored in (tr.Moments.load(tmp_path / "state"), pickle.loads(pickle.dumps(moments))):
        assert (restored.axis, restored.count) == (axis, moments.count)
        np.testing.assert_allclose(
            restored.update(x).var(), tr.Moments(axis).merge(moments).update(x).var(), rtol=1e-14
        )


def test_format_1_still_opens():
    moments = tr.Moments.load(FORMAT_1)
    assert (moments.axis, moments.count) == (0, 4)
    assert (moments.mean().tolist(), moments.var().tolist()) == ([2.5, 25], [1.25, 125])


def test_format_1_without_an_axis_still_opens(tmp_path):
    fields = {name: np.asarray(array).flat[0] for name, array in np.load(FORMAT_1).items()}
    del fields["axis"]
    np.savez(tmp_path / "state.npz", **fields)
    assert described(tr.Moments.load(tmp_path / "state.npz")) == (None, 4, 2.5, 1.25)


def test_format_1_merged_into_moments_without_an_axis_still_opens(tmp_path):
    np.savez(tmp_path / "state.npz", **{n: a for n, a in np.load(FORMAT_1).items() if n != "axis"})
    assert described(tr.Moments.load(tmp_path / "state.npz")) == (None, 4, [2.5, 25], [1.25, 125])


def described(moments):
    values = (moments.mean().tolist(), moments.var().tolist()) if moments.count else ()
    return moments.axis, moments.count, *values


def flipped(content, positions):
    for position in positions:
        for bits in (0x01, 0x08, 0xFF):
            yield content[:position] + bytes([content[position] ^ bits]) + content[position + 1 :]


def with_a_member_dropped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as whole:
        for dropped in whole.namelist():
            with zipfile.ZipFile(rest := io.BytesIO(), "w") as archive:
                for name in whole.namelist():
                    if name != dropped:
                        archive.writestr(name, whole.read(name))
            yield rest.getvalue()


def assert_exact_or_refused(path, damaged_contents):
    exact = described(tr.Moments.load(path))
    for content in damaged_contents:
        path.unlink()
        path.write_bytes(content)
        try:
            loaded = tr.Moments.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert described(loaded) == exact


@pytest.mark.parametrize("kind", ["one axis of one", "no data", "format 1"])
def test_a_damaged_file_loads_exactly_or_not_at_all(tmp_path, kind):
    path = tmp_path / "state"
    if kind == "format 1":
        path.write_bytes(FORMAT_1.read_bytes())
    else:
        tr.Moments(0).update([] if kind == "no data" else [1.0, 2.0]).save(path)
    content = path.read_bytes()
    everywhere = range(len(content))
    cut = (content[:end] for end in everywhere)
    damaged = [*flipped(content, everywhere), *cut]
    if kind != "format 1":  # There, a whole file without an axis is what None was saved as.
        damaged += with_a_member_dropped(content)
    assert_exact_or_refused(path, damaged)


def test_damage_cannot_hide_the_last_member_of_format_1(tmp_path):
    np.savez(path := tmp_path / "state.npz", format=1, count=0, axis=0)
    content = path.read_bytes()
    assert_exact_or_refused(path, flipped(content, range(len(content))))


def test_a_damaged_shape_in_a_large_file_is_noticed(tmp_path):
    tr.Moments(0).update(sample((2, 9000))).save(path := tmp_path / "state")
    content = path.read_bytes()
    assert_exact_or_refused(path, flipped(content, [content.rindex(b"(9000,)") + 1]))


def test_a_damaged_file_is_named(tmp_path):
    tr.Moments().update([1.0]).save(tmp_path / "state")
    for content in (b"", b"text", (tmp_path / "state").read_bytes()[:200]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match="bad does not hold saved Moments"):
            tr.Moments.load(tmp_path / "bad")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666])
def test_saving_keeps_a_file_s_permissions(tmp_path, mode):
    path = tmp_path / "state"
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    tr.Moments().save(path)
    after = path.stat()
    assert stat.S_IMODE(after.st_mode) == mode
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)


def test_a_private_file_is_private_while_it_is_written(python):
    """An audit hook looks at the folder before each step that touches a file."""
    code = """
        import os, sys
        os.umask(0o077), tr.Moments().save("state"), os.umask(0)
        modes = {}
        def look(event, arguments):
            if event in ("open", "os.chmod", "os.chown", "os.rename"):
                for name in os.listdir():
                    modes.setdefault(name, set()).add(oct(os.stat(name).st_mode & 0o777))
        sys.addaudithook(look)
        tr.Moments().save("state")
        print(*modes.values())
    """
    assert python(code) == "{'0o600'} {'0o600'}"
