"""PyTorch's own OpInfo samples and error inputs, with and without `enable`."""

import warnings

import pytest
import torch
from enabled import FLOATS, assert_same, ours_at_any_size
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tvm_reduce.torch import disable
from tvm_reduce.torch.aten.replacements import REPLACEMENTS

LAYER = ("native_layer_norm", "native_layer_norm_backward")
GROUP = ("native_group_norm", "native_group_norm_backward")
BATCH = ("native_batch_norm", "native_batch_norm_backward")
REACHED = {
    **{name: (name,) for name in ("nansum", "amax", "amin", "aminmax", "argmax", "argmin")},
    **{name: (f"{name}.correction",) for name in ("var", "std", "var_mean", "std_mean")},
    **{f"{name}.reduction_no_dim": (name,) for name in ("max", "min")},
    **{f"{name}.reduction_with_dim": (f"{name}.dim",) for name in ("max", "min")},
    **{name: (f"_{name}", f"_{name}_backward_data") for name in ("softmax", "log_softmax")},
    "sum": ("sum.dim_IntList",),
    "mean": ("mean.dim",),
    "prod": ("prod", "prod.dim_int"),
    "logsumexp": ("logsumexp",),
    "linalg.vector_norm": ("linalg_vector_norm",),
    "norm": ("linalg_vector_norm",),
    "_softmax_backward_data": ("_softmax_backward_data",),
    "native_layer_norm": LAYER,
    "nn.functional.layer_norm": LAYER,
    "nn.functional.rms_norm": ("_fused_rms_norm", "_fused_rms_norm_backward"),
    "nn.functional.group_norm": GROUP,
    "native_batch_norm": BATCH,
    "nn.functional.batch_norm": BATCH,
    "nn.functional.instance_norm": BATCH,
}
"""The replacements that the samples of each OpInfo must reach."""
INFOS = {info.full_name: info for info in op_db if info.full_name in REACHED}
each_info = pytest.mark.parametrize("name", REACHED)


def outcome(info, sample, dtype=None):
    """The results, the arguments afterwards and the gradients; then the warnings."""

    def copied(tensor):
        own = tensor.detach().to(dtype if tensor.is_floating_point() else None, copy=True)
        return own.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(
        torch.Tensor, copied, ((sample.input, *sample.args), sample.kwargs)
    )
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = tree_leaves(info.op(*args, **kwargs))
    leaves, gradients = [each for each in tensors if each.requires_grad], ()
    if results[0].requires_grad:
        upstream = (torch.arange(results[0].numel()) * 5 % 7 / 4 - 0.5).view(results[0].shape)
        gradients = torch.autograd.grad(
            results[0], leaves, upstream.to(results[0]), allow_unused=True
        )
    return [*results, *tensors, *gradients], [str(each.message) for each in caught]


def test_every_replacement_has_samples():
    reached = {each for names in REACHED.values() for each in names}
    assert REPLACEMENTS.keys() - reached == {"norm.ScalarOpt_dim"}  # test_enable.py calls that.


@pytest.mark.sampled(3)
@each_info
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_samples(name, dtype):
    info = INFOS[name]
    needs_gradient = info.supports_autograd and name != "_softmax_backward_data"
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=needs_gradient))
    with ours_at_any_size() as ran:
        found = [outcome(info, each) for each in samples]
    assert ran >= set(REACHED[name])
    for sample, (ours, our_warnings) in zip(samples, found):
        stock, stock_warnings = outcome(info, sample)
        is_typed = any(isinstance(each, torch.dtype) for each in sample.args)
        exact = stock if is_typed else outcome(info, sample, torch.float64)[0]
        assert our_warnings == stock_warnings
        assert_same(ours, stock, exact, sample)


@pytest.mark.parametrize("name", [name for name, info in INFOS.items() if info.error_inputs_func])
def test_error_inputs(name):
    def error_of(sample):
        with pytest.raises(Exception) as raised:
            INFOS[name].op(sample.input, *sample.args, **sample.kwargs)
        return raised.type, str(raised.value)

    with ours_at_any_size():
        for each in INFOS[name].error_inputs("cpu"):
            ours = error_of(each.sample_input)
            with disable():
                assert ours == error_of(each.sample_input)


def passes(check, function, leaves):
    try:
        return check(function, leaves, fast_mode=True)
    except RuntimeError:
        return False


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", [name for name, info in INFOS.items() if info.supports_autograd])
def test_first_and_second_derivatives(name):
    info = INFOS[name]
    with ours_at_any_size() as ran:
        for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
            given = (sample.input, *sample.args, *sample.kwargs.values())
            leaves = [each for each in given if getattr(each, "requires_grad", False)]

            def function(*values, sample=sample, leaves=leaves):
                swapped = {id(leaf): value for leaf, value in zip(leaves, values)}
                args, kwargs = tree_map_only(
                    torch.Tensor,
                    lambda each: swapped[id(each)] if id(each) in swapped else each.clone(),
                    ((sample.input, *sample.args), sample.kwargs),
                )
                results = tree_leaves(info.op(*args, **kwargs))
                return tuple(each for each in results if each.is_floating_point())[
                    : 1 if name.startswith("native") else 2
                ]

            for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
                if not passes(check, function, leaves):
                    with disable():  # Some samples have no derivative, or a NaN result.
                        assert not passes(check, function, leaves), sample
    assert ran >= set(REACHED[name])
