import json
import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest
from commands import CALL, RIGHT, command

import tvm_reduce as tr
from tvm_reduce.cpu import host
from tvm_reduce.store.bundle import Bundle

OPS = ("var", "log_softmax", "group_norm", "cross_entropy")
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


def edit_manifest(bundle, **changes):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["targets"]["x86-64-v3"] |= changes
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
from test_layouts import EXOTIC, LAYOUTS
for shape, axis in [*list(LAYOUTS.values())[:-1], ((3000, 3000), 0), ((3000, 3000), 1)]:
    for name in {OPS}:
        check(name, sample(shape, "float16"), axis)
for view in EXOTIC.values():
    for name in {OPS}:
        check(name, view(sample((300, 1000), "float16")), 0)
x = np.zeros((3000, 3000), "float16")
tr.log_softmax(x, out=x), tr.group_norm(x, 30, x[0]), tr.cross_entropy(x, np.zeros(3000, int))
print(tr.explain(tr.var, x).cpu)"""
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
    targets = (
        "--target=x86-64-v4",
        "--target=bdver4",
    )  # The second has instructions that no newer CPU has.
    command(
        os.environ["TVM_REDUCE_CACHE"],
        "build",
        "--workload",
        tmp_path / "calls.json",
        *targets,
        "--output",
        bundle,
    )
    assert Bundle.open(bundle).cpu.name == host().level
    if host().level == "x86-64-v4":
        code = f"tr.load({str(bundle)!r}); print(tr.sum(np.ones((700, 900), 'float32'), 0)[0])"
        assert python(code, PATH="", TVM_REDUCE_CACHE="/sys/kernel/store") == "700.0"


def test_a_kernel_that_the_bundle_lacks_is_built_if_it_can_be(bundle, python):
    assert python(CALL, TVM_REDUCE_BUNDLE=bundle) == RIGHT


def test_an_unusable_bundle_is_refused_with_the_cause(bundle):
    def refused(cause):
        with pytest.raises(RuntimeError, match=cause):
            tr.load(bundle)

    library = next(bundle.rglob("var*.so"))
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
    opened = Bundle.open(STORED / "bundle-1")
    assert opened.cpu.name == "x86-64-v2" and opened.log.read_text().count("winner") == 1
