import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from commands import CALL, RIGHT, command
from test_tuning import write_winner

import tvm_reduce as tr
from tvm_reduce.cpu import host
from tvm_reduce.kernel import Task
from tvm_reduce.schedules.space import defaults, fingerprint
from tvm_reduce.store.bundle import open_bundle

OPS = ("log_softmax", "group_norm")
STORED = Path(__file__).parent / "stored"
pytestmark = [
    pytest.mark.xdist_group("bundle"),
    pytest.mark.skipif("avx2" not in host().flags, reason="needs AVX2"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("built"), os.environ["TVM_REDUCE_CACHE"]
    command(
        store,
        "build",
        *(f"--op={op}" for op in OPS),
        "--dtype=float16",
        "--target=x86-64-v3",
        "--output",
        folder,
    )
    return folder


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / 'it\'s "moved"')


def edit_manifest(bundle, target="x86-64-v3", **changes):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["targets"][target] |= changes
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_a_bundle_serves_every_layout_in_another_environment(bundle, tmp_path):
    """It has no PATH, no XGBoost and no store that could be written."""
    venv.create(tmp_path / "second", symlinks=True)
    paths = [str(Path(tr.__file__).parents[1]), str(Path(__file__).parent), *site.getsitepackages()]
    code = f"""
import sys
sys.path += {paths}
sys.modules["xgboost"] = None
import numpy as np, tvm_reduce as tr
from table import check, sample
from shapes import LAYOUTS
from test_layouts import EXOTIC
for shape, axis in [*list(LAYOUTS.values())[:-1], ((3000, 3000), 0), ((3000, 3000), 1)]:
    for name in {OPS}:
        check(name, sample(shape, "float16"), axis)
for view in EXOTIC.values():
    for name in {OPS}:
        check(name, view(sample((300, 1000), "float16")), 0)
x = np.zeros((3000, 3000), "float16")
tr.log_softmax(x, out=x), tr.group_norm(x, 30, x[0])
print(tr.explain(tr.log_softmax, x).cpu)"""
    variables = {
        "PATH": "",
        "TVM_REDUCE_BUNDLE": str(bundle),
        "TVM_REDUCE_CACHE": "/sys/kernel/store",
    }
    done = subprocess.run(
        [tmp_path / "second/bin/python", "-c", code], env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == "x86-64-v3", done.stderr


def test_the_best_target_is_chosen_and_a_workload_is_covered(bundle, python, tmp_path):
    (tmp_path / "calls.json").write_text('{"calls": [{"op": "sum", "shape": [5, 6]}]}')
    targets = ("--target=x86-64-v4", "--target=x86-64-v2")
    command(
        os.environ["TVM_REDUCE_CACHE"],
        "build",
        "--workload",
        tmp_path / "calls.json",
        *targets,
        "--output",
        bundle,
    )
    # No newer CPU has the last of these.
    edit_manifest(bundle, "x86-64-v2", flags=[*host().flags, "xop"])
    assert open_bundle(bundle).cpu.name == host().level
    if host().level == "x86-64-v4":
        code = f"tr.load({str(bundle)!r}); print(tr.sum(np.ones((700, 900), 'float32'), 0)[0])"
        assert python(code, PATH="", TVM_REDUCE_CACHE="/sys/kernel/store") == "700.0"


def test_a_kernel_that_the_bundle_lacks_is_built_if_it_can_be(bundle, python):
    assert python(CALL, TVM_REDUCE_BUNDLE=bundle) == RIGHT


def test_an_unusable_bundle_is_refused_with_the_cause(bundle):
    def refused(cause):
        with pytest.raises(RuntimeError, match=cause):
            tr.load(bundle)

    library = bundle / "x86-64-v3.so"
    library.write_bytes(library.read_bytes()[:3000])
    refused(f"{library.name} is missing or damaged")
    edit_manifest(bundle, runtime="9.9")
    refused("tvm_ffi 9.9 runtime")
    edit_manifest(bundle, flags=["avx2", "xop"])
    refused("x86-64-v3 needs xop")
    (bundle / "manifest.json").write_text("{")
    refused("manifest.json is damaged")
    (bundle / "manifest.json").unlink()
    refused("not a bundle")


def test_an_unknown_target_or_op_is_named(store):
    assert "unknown target 'pentium9'" in command(store, "build", "--target=pentium9", status=1)
    assert "op 'variance' is unknown" in command(store, "build", "--op=variance", status=1)


def test_bundle_format_1_still_opens():
    opened = open_bundle(STORED / "bundle-1")
    assert opened.cpu.name == "x86-64-v2" and opened.log.read_text().count("winner") == 1


def test_one_command_brings_format_1_up_to_date(python, tmp_path):
    bundle = shutil.copytree(STORED / "bundle-1", tmp_path / "old bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    files = ("launcher.so", "max_uint8_rows-0a.so", "maximum_finish_uint8_rows-1b.so")
    manifest["targets"]["x86-64-v2"]["files"] |= dict.fromkeys(files, "")
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    records = open_bundle(bundle).log.read_text()
    code = "try: print(tr.nanmax(np.uint8([1, 9, 3])))\nexcept RuntimeError as error: print(error)"
    bare = {"TVM_REDUCE_BUNDLE": bundle, "PATH": "", "TVM_REDUCE_CACHE": "/sys/kernel/store"}
    advised = shlex.split(python(code, **bare).split("`")[-2])
    assert advised == ["tvm-reduce", "upgrade", str(bundle)]
    command(os.environ["TVM_REDUCE_CACHE"], *advised[1:])
    assert python(code, **bare) == "9"
    assert open_bundle(bundle).log.read_text() == records
    assert not list(bundle.glob("x86-64-v2-*"))


def test_bundle_format_2_still_runs(python):
    """It is never built again, so it stands for a bundle from before an upgrade."""
    code = """
        x = np.arange(60_000, dtype="uint8").reshape(3, -1)
        wide = np.empty((), "int16")
        print(tr.max(x[:, 1:30:2], 1), tr.max(x, out=wide), tr.max(x, (), keepdims=True).shape)
        try: tr.max(x[:0], 0)
        except ValueError as error: print(error)
    """
    found = python(
        code, TVM_REDUCE_BUNDLE=STORED / "bundle-2", PATH="", TVM_REDUCE_CACHE="/sys/kernel/store"
    )
    assert found.startswith("[29 61 93] 255 (3, 20000)\nx has no elements")


@pytest.mark.full
def test_gradients_dask_and_moments_need_no_compiler(tmp_path, python):
    options = ("--op=var", "--op=logsumexp", "--dtype=float32")
    command(os.environ["TVM_REDUCE_CACHE"], "build", *options, "--output", tmp_path)
    code = """
        import dask.array as da, torch
        x = torch.arange(12.0).reshape(3, 4).requires_grad_()
        for ours, theirs in ((tr.var(x, 1), x.var(1, False)), (tr.logsumexp(x, 0), x.logsumexp(0))):
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
        batch = np.arange(4, dtype="float32")
        moments = tr.Moments().update(batch).update(batch)
        print(tr.var(da.from_array(batch, 2)).compute(), moments.mean(), moments.var())
    """
    assert (
        python(code, TVM_REDUCE_BUNDLE=tmp_path, PATH="", TVM_REDUCE_CACHE="/sys/kernel/store")
        == "1.25 1.5 1.25"
    )


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which pip has installed a wheel of kernels."""
    folder = tmp_path_factory.mktemp("wheel")
    options = ("--op=max", "--dtype=uint8", "--target=x86-64-v2")
    command(os.environ["TVM_REDUCE_CACHE"], "build", *options, "--wheel", folder)
    (wheel,) = folder.glob("tvm_reduce_kernels-*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, folder / "site", wheel], check=True, capture_output=True)
    return folder / "site"


def with_wheel(installed):
    return f"import sys\nsys.path.append({str(installed)!r})\nx = np.full((3, 5000), 7, 'uint8')\n"


SOURCE = "print(tr.max(x), tr.explain(tr.max, x).cpu, tr.explain(tr.max, x).kernels[0].source)\n"


def test_an_installed_wheel_is_found_and_needs_no_compiler(installed, python):
    code = with_wheel(installed) + "sys.modules['tvm'] = None\n" + SOURCE
    assert python(code, PATH="", TVM_REDUCE_CACHE="/sys/kernel/store") == "7 x86-64-v2 default"
    assert python(with_wheel(installed) + CALL) == RIGHT  # What it lacks is built.


def test_the_users_tuned_kernels_come_before_the_wheels(installed, python, store):
    task = Task("fold", "long_rows", "cache")
    write_winner(
        store,
        task=str(task),
        fingerprint=fingerprint(task),
        decisions=defaults(task) | {"vectors": 2},
    )
    code = with_wheel(installed) + SOURCE
    assert python(code, TVM_REDUCE_CACHE=store, PATH="").startswith("7 ")  # The wheel's stands in.
    assert not list(store.rglob("*.so"))
    assert python(code, TVM_REDUCE_CACHE=store) == f"7 {host().name} user"
    assert list(store.rglob("max_uint8_long_rows-*.so"))


def test_a_wheel_that_is_damaged_or_for_another_cpu_is_named(installed, python, tmp_path, store):
    site = shutil.copytree(installed, tmp_path / "site")
    code = with_wheel(site) + "try: tr.max(x)\nexcept RuntimeError as error: print(error)"
    (site / "tvm_reduce_kernels/x86-64-v2.so").write_bytes(b"")
    assert "x86-64-v2.so is missing or damaged" in python(code)
    manifest = site / "tvm_reduce_kernels/manifest.json"
    manifest.write_text(manifest.read_text().replace('"popcnt"', '"xop"'))
    assert "x86-64-v2 needs xop" in python(code, PATH="", TVM_REDUCE_CACHE=store)


def test_a_bundle_follows_this_processs_thread_settings(bundle, python):
    code = """
        import os
        x = np.ones((2000, 1000), "float16")
        for threads in (1, 3):
            tr.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            tr.log_softmax(x)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert python(code, TVM_REDUCE_BUNDLE=bundle).split() == ["0", "2"]


def test_a_bundle_that_is_built_again_can_be_loaded_again(bundle, python, tmp_path):
    other = tmp_path / "other"
    options = ("--op=max", "--dtype=uint8", "--target=x86-64-v3", "--output", other)
    command(os.environ["TVM_REDUCE_CACHE"], "build", *options)
    code = f"""
        import os
        tr.load({str(bundle)!r})
        print(tr.group_norm(np.float16([[1, 3]]), 1)[0, 1])
        os.replace({str(other / "x86-64-v3.so")!r}, {str(bundle / "x86-64-v3.so")!r})
        tr.load({str(bundle)!r})
        print(tr.max(np.uint8([1, 9])))
    """
    assert python(code, PATH="", TVM_REDUCE_CACHE="/sys/kernel/store") == "1.0\n9"


def test_no_elements_into_a_narrower_out(python, tmp_path):
    options = ("--op=sum", "--dtype=uint8", "--output", tmp_path)
    command(os.environ["TVM_REDUCE_CACHE"], "build", *options)
    code = "print(tr.sum(np.empty((0, 2), 'uint8'), 0, out=np.ones(2, 'int16')))"
    assert python(code, TVM_REDUCE_BUNDLE=tmp_path, PATH="") == "[0 0]"
