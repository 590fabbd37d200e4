import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tvm_reduce as tr
from tvm_reduce.runtime.dispatch import observed, run
from tvm_reduce.runtime.plans import plan_of
from tvm_reduce.tuning.workload import read_workload

STORED = Path(__file__).parent / "stored" / "workload-1.json"


def test_record_writes_shapes_and_counts(tmp_path):
    image = np.ones((2, 5, 5, 8), "float16").transpose(0, 3, 1, 2)
    with pytest.raises(KeyError), tr.record(tmp_path / "calls.json"):
        for _ in range(12):
            tr.var(torch.ones(300, 40), 1)
        for _ in range(3):
            tr.group_norm(image, 4, out=image)
        tr.vector_norm(np.ones((7, 9)), 3, (0, 1))
        raise KeyError
    tr.sum(image)
    expected = STORED.read_text().replace('"format": 1', '"format": 2')
    left_out = '"operands": {"weight": null, "bias": null}, "out"'
    assert (tmp_path / "calls.json").read_text() == expected.replace('"out"', left_out)


def test_a_recorded_training_step_reads_back(tmp_path):
    x, weight = torch.ones(4, 6, 5, requires_grad=True), torch.ones(6, requires_grad=True)
    with tr.record(tmp_path / "calls.json"):
        y = tr.batch_norm(tr.group_norm(x, 2, weight), training=True)
        tr.cross_entropy(tr.rms_norm(y), torch.zeros(4, 6, dtype=torch.long)).backward()
    cases = [case for case, _ in read_workload(tmp_path / "calls.json", to_run=True)]
    assert {"norm_backward", "norm_backward_all", "batch_norm_backward", "mean_of_losses"} <= {
        case.op.name for case in cases
    }
    assert all(case.plan().launches for case in cases)


def test_format_1_still_opens():
    assert [(str(case), count) for case, count in read_workload(STORED, True)] == [
        ("var float32 300x40", 12),
        ("layer_norm float16 2x8x5x5", 3),
        ("norm_3 float64 7x9", 1),
    ]


EDITS = [
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: "// mine\n" + text.replace('"count": 1}', '"count": 1,},'),
    lambda text: text.replace('"', "'"),
    lambda text: text.replace("300", "300.0").replace("12", '"12"').replace('"var"', '" Var"'),
    lambda text: text.replace('"norm_3"', '"vector_norm", "ord": 3').replace(
        "layer_norm", "group_norm"
    ),
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_reads_the_same(tmp_path, edit):
    (tmp_path / "edited").write_bytes(edit(STORED.read_text()).encode())
    assert read_workload(tmp_path / "edited", True) == read_workload(STORED, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"op": "variance"}, "op 'variance' is unknown"),
        ({"dtype": "float8"}, "dtype 'float8' is unknown"),
        ({"axis": 5}, "axis 5 is out of bounds"),
        ({"axsi": 0}, "axsi"),
        ({"shape": [3, -1]}, "shape"),
        ({"strides": [1]}, "strides"),
        ({"count": "many"}, "count"),
        ({"shape": [10**7, 10**7]}, "GB of memory"),
    ],
)
def test_a_mistake_names_the_call_and_the_cause(tmp_path, change, cause):
    content = json.loads(STORED.read_text())
    content["calls"][2] |= change
    (tmp_path / "edited").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"call 3: .*{cause}"):
        read_workload(tmp_path / "edited", True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "edited"),
        (b'{\n"calls": [}', "line 2"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"format": 3, "calls": [1]}', "format"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "edited").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_workload(tmp_path / "edited", True)


def test_a_recorded_call_is_tuned_with_the_operands_that_it_had(tmp_path):
    x, row = np.ones((30, 200), "float32"), np.ones(200, "float32")
    calls = [
        (tr.layer_norm, {}),
        (tr.layer_norm, {"weight": row}),
        (tr.layer_norm, {"weight": row, "bias": row}),
        (tr.var, {"axis": 0, "where": row > 0, "weights": x[:, :1].copy()}),
    ]
    for function, keywords in calls:
        with tr.record(tmp_path / "calls.json"):
            function(x, **keywords)
        names = []
        with observed(lambda site, names=names: names.append(plan_of(site).name)):
            function(x, **keywords)
        ((case, _),) = read_workload(tmp_path / "calls.json", to_run=True)
        assert [case.plan().name] == names
        assert run(*case.site(case.arrays())).shape == function(x, **keywords).shape
