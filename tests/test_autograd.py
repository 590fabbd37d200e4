import math
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import tvm_reduce as tr
from tvm_reduce.ops.layer_gradients import norm_backward_all
from tvm_reduce.runtime import compiled as call_path
from tvm_reduce.runtime.dispatch import Site
from tvm_reduce.runtime.plans import plan_of
from tvm_reduce.torch import operator, tensors

SHAPE = (3, 4, 5)


def target_for(x):
    shape = (x.shape[0], *x.shape[2:])
    return (torch.arange(math.prod(shape)) % 5 - 1).clamp(max=x.shape[1] - 1).reshape(shape)


def running(x):
    return torch.full(x.shape[1:2], 0.5, dtype=x.dtype), torch.full(
        x.shape[1:2], 2.0, dtype=x.dtype
    )


REDUCTIONS = """sum prod mean max min minmax logsumexp var std mean_var
    nansum nanmean nanvar nanstd nanmax nanmin"""
# name: (a function of x and parameters, the axes of x that give each parameter's shape)
COMPOSED = {
    **{name: (partial(getattr(tr, name), axis=(0, 2)), ()) for name in REDUCTIONS.split()},
    "var keepdims": (partial(tr.var, axis=1, correction=1, keepdims=True), ()),
    **{
        f"norm {p}": (partial(tr.vector_norm, ord=p, axis=-1), ())
        for p in (0, 1, 2, 3, 1.5, -1, math.inf)
    },
    **{f"normalize {p}": (partial(tr.normalize, ord=p), ()) for p in (1, 2, 2.5)},
    "batch_norm_stats": (tr.batch_norm_stats, ()),
    "affine_channel": (tr.affine_channel, (1, 1)),
    "batch_norm": (lambda x, *p: tr.batch_norm(x, *running(x), *p), (1, 1)),
}
KERNELS = {
    "softmax": (partial(tr.softmax, axis=1), ()),
    "log_softmax": (tr.log_softmax, ()),
    **{
        f"cross_entropy {how}": (
            lambda x, how=how: tr.cross_entropy(
                x, target_for(x), axis=1, ignore_index=-1, reduction=how
            ),
            (),
        )
        for how in ("mean", "sum", "none")
    },
    "cross_entropy adjusted": (
        lambda x: tr.cross_entropy(
            x,
            target_for(x),
            axis=1,
            ignore_index=-1,
            weight=running(x)[0].cumsum(0),
            label_smoothing=0.2,
            temperature=0.7,
        ),
        (),
    ),
    "softmax tempered": (partial(tr.softmax, axis=1, temperature=0.7), ()),
    "log_softmax tempered": (partial(tr.log_softmax, temperature=3), ()),
    "logsumexp tempered": (partial(tr.logsumexp, axis=1, temperature=0.7), ()),
    "layer_norm": (tr.layer_norm, (-1, -1)),
    "layer_norm plain": (partial(tr.layer_norm, axis=(0, 1)), ()),
    "rms_norm": (tr.rms_norm, (-1,)),
    "group_norm": (lambda x, *p: tr.group_norm(x, 2, *p), (1, 1)),
    "batch_norm training": (lambda x, *p: tr.batch_norm(x, *running(x), *p, training=True), (1, 1)),
}
STOCK = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
    "cross_entropy mean": lambda x: functional.cross_entropy(x, target_for(x), ignore_index=-1),
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
    "group_norm": lambda x, *p: functional.group_norm(x.contiguous(), 2, *p),
    "batch_norm training": lambda x, *p: functional.batch_norm(x, None, None, *p, True),
    "batch_norm": lambda x, *p: functional.batch_norm(x, *running(x), *p),
    "logsumexp": partial(torch.logsumexp, dim=(0, 2)),
    "std": partial(torch.std, dim=(0, 2), correction=0),
    "var keepdims": partial(torch.var, dim=1, keepdim=True),
    "max": partial(torch.amax, dim=(0, 2)),
}
ALL = COMPOSED | KERNELS


def leaves(name, shape=SHAPE, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [shape, *((shape[axis],) for axis in ALL[name][1])]
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


def gradients(function, inputs, **options):
    result = function(*inputs)
    result = result[-1] if isinstance(result, tuple) else result
    quarters = torch.randint(-8, 9, result.shape, generator=torch.Generator().manual_seed(1))
    upstream = ((quarters + 0.5) / 4).to(result.dtype)
    return torch.autograd.grad(result, inputs, upstream, **options)


def assert_near(found, exact, tolerance):
    for own, wide in zip(found, exact, strict=True):
        assert (own.double() - wide).abs().max() <= tolerance * wide.abs().max()


@pytest.mark.parametrize("name", ALL)
def test_gradcheck(name):
    assert torch.autograd.gradcheck(ALL[name][0], leaves(name))


@pytest.mark.parametrize("name", ALL)
def test_a_second_derivative_is_right(name):
    function, inputs = ALL[name][0], leaves(name)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    # That checks the composed first derivative only against itself.
    assert_near(gradients(function, inputs, create_graph=True), gradients(function, inputs), 1e-13)


@pytest.mark.parametrize("name", ALL)
def test_opcheck(name, monkeypatch):
    calls, real = [], operator.operator
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "_is_tracing", lambda: not calls)  # Until the operator runs.
        patch.setattr(
            operator, "operator", lambda *arguments: calls.append(arguments) or real(*arguments)
        )
        ALL[name][0](*leaves(name))
    assert set(torch.library.opcheck(real, calls[0]).values()) == {"SUCCESS"}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_gradients_match_float64(name, dtype):
    narrow = leaves(name, dtype=dtype)
    found = gradients(ALL[name][0], narrow)
    assert {each.dtype for each in found} == {dtype}
    exact = gradients(ALL[name][0], [each.detach().double().requires_grad_() for each in narrow])
    assert_near(found, exact, 2 * torch.finfo(dtype).eps)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize(
    "shape", [(40, 6, 300), (2, 4, 70_001), (3000, 4, 3), (5, 48, 700), (70, 600, 20)]
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_backward_kernels_on_every_pattern(name, shape, channels_last):
    x, *parameters = leaves(name, shape, torch.float32)
    x = x.detach().mT.contiguous().mT.requires_grad_() if channels_last else x
    exact = gradients(
        STOCK[name], [each.detach().double().requires_grad_() for each in (x, *parameters)]
    )
    assert_near(gradients(ALL[name][0], [x, *parameters]), exact, 1e-5)


@pytest.mark.parametrize("name", ALL)
def test_gradients_are_finite_on_zeros_and_masks(name):
    x, *parameters = leaves(name)
    with torch.no_grad():
        x.zero_()
        if "softmax" in name or name.startswith(("logsumexp", "cross_entropy")):
            x[:, 3, 1:4] = -math.inf
            x[0, :, 0] = (
                -math.inf if name.startswith("cross_entropy") else 0
            )  # This one is ignored.
    assert all(each.isfinite().all() for each in gradients(ALL[name][0], [x, *parameters]))


def test_nan_skipping_gradients_skip_nan():
    x = torch.tensor([[1, math.nan, 3], [math.nan] * 3], requires_grad=True)
    for function, expected in [
        (tr.nanmean, [0.5, 0, 0.5]),
        (tr.nanvar, [-1, 0, 1]),
        (tr.nanmax, [0, 0, 1]),
    ]:
        assert torch.autograd.grad(function(x, 1).nansum(), x)[0].tolist() == [expected, [0, 0, 0]]


def test_compiled_without_graph_breaks():
    def model(x, weight, bias):
        y = tr.softmax(tr.rms_norm(tr.layer_norm(x, weight, bias), weight))
        return tr.cross_entropy(y, target_for(y).abs(), axis=1) + tr.vector_norm(tr.var(y, 1))

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for shape in (SHAPE, (6, 4, 5), (7, 4, 9)):
        inputs = leaves("layer_norm", shape)
        assert_near(gradients(compiled, inputs), gradients(model, inputs), 1e-12)
        with torch.no_grad():
            assert compiled(*inputs) == model(*inputs)


def test_a_public_function_can_be_compiled_by_itself():
    x = torch.arange(12.0).view(3, 4) ** 2
    compiled = torch.compile(tr.var, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, 1), tr.var(x, 1))


@pytest.mark.full
def test_compiled_by_inductor_in_channels_last():
    def model(x, *parameters):
        return tr.batch_norm(x.relu(), *running(x), *parameters, training=True) * x

    x, *parameters = leaves("group_norm", (2, 4, 5, 3), torch.float32)
    inputs = [x.detach().to(memory_format=torch.channels_last).requires_grad_(), *parameters]
    assert_near(
        gradients(torch.compile(model, fullgraph=True), inputs), gradients(model, inputs), 1e-5
    )


@pytest.mark.parametrize("name", KERNELS)
def test_make_fx_sees_the_calls(name):
    def step(inputs):
        return torch.autograd.grad(ALL[name][0](*inputs).sin().sum(), inputs)

    inputs = leaves(name)
    step(inputs)
    graph = make_fx(step)(inputs)
    others = [(each * 2 + 1).detach().requires_grad_() for each in inputs]
    assert_near(graph(others), step(others), 1e-13)


def test_torch_func_is_refused_by_name():
    (x,) = leaves("softmax")
    tr.softmax(x)
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.vmap(lambda scale: tr.softmax(x) * scale)(torch.ones(2))


def test_a_repeated_backward_pass_is_recorded(tmp_path):
    total = tr.softmax(*leaves("softmax")).square().sum()
    total.backward(retain_graph=True)
    with tr.record(tmp_path / "workload.json"):
        total.backward()
    assert "softmax_backward" in (tmp_path / "workload.json").read_text()


def test_inference_mode_and_autocast():
    x, weight, bias = leaves("layer_norm", dtype=torch.float32)
    with torch.inference_mode():
        assert not tr.layer_norm(x * 1, weight, bias).requires_grad
    with torch.autocast("cpu"):
        y = tr.layer_norm(x @ torch.eye(5), weight, bias)
        loss = tr.cross_entropy(y, target_for(y).abs(), axis=1)
    loss.backward()
    assert (y.dtype, loss.dtype, weight.grad.dtype) == (
        torch.bfloat16,
        torch.float32,
        torch.float32,
    )


def test_forward_mode_is_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="gradient"):
        tr.sum(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_a_result_may_be_changed_in_place():
    x, *parameters = leaves("group_norm")
    expected = gradients(
        lambda *inputs: KERNELS["batch_norm training"][0](*inputs).relu(), [x, *parameters]
    )
    assert_near(
        gradients(
            lambda *inputs: KERNELS["batch_norm training"][0](*inputs).relu_(), [x, *parameters]
        ),
        expected,
        0,
    )


@pytest.mark.parametrize("function", [tr.var, tr.nansum, tr.max, tr.vector_norm])
def test_a_reduction_may_be_changed_in_place(function):
    (x,) = leaves("var")
    expected = gradients(partial(function, axis=1), [x])
    assert_near(gradients(lambda x: function(x, axis=1).add_(1), [x]), expected, 0)


@pytest.mark.parametrize("name", KERNELS)
def test_a_repeated_step_gives_the_first_ones_gradients(name):
    inputs = leaves(name, (5, 4, 7))
    first = gradients(ALL[name][0], inputs)
    for _ in range(2):
        assert_near(gradients(ALL[name][0], inputs), first, 0)
    with torch.no_grad():
        assert not ALL[name][0](*inputs).requires_grad
    assert_near(gradients(lambda *_: ALL[name][0](*inputs), inputs[-1:]), first[-1:], 0)


@pytest.mark.parametrize("name", KERNELS)
def test_saved_tensors_may_come_back_in_another_layout(name):
    def reordered(tensor):
        axes = list(range(tensor.ndim))[::-1]
        return tensor.permute(axes).contiguous().permute(axes)

    inputs = leaves(name)
    expected = [gradients(ALL[name][0], inputs) for _ in range(2)][-1]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, reordered):
        assert_near(gradients(ALL[name][0], inputs), expected, 1e-13)


def test_an_input_that_was_replaced_before_backward_is_refused():
    x, *parameters = leaves("layer_norm")
    gradients(tr.layer_norm, [x, *parameters])
    y = tr.layer_norm(x, *parameters)
    parameters[0].data = parameters[0].data[:2]
    with pytest.raises(ValueError, match="weight must have shape"):
        y.backward(torch.ones_like(y))


def test_gradients_do_not_overflow_on_the_way():
    for function, values in [
        (partial(tr.vector_norm, ord=1), [1e30, 1e-20]),
        (tr.vector_norm, [3e38, 3e38]),
        (tr.std, [3e38, 3e38, -3e38]),
    ]:
        x = torch.tensor(values, requires_grad=True)
        assert_near(
            gradients(function, [x]),
            gradients(function, [x.detach().double().requires_grad_()]),
            1e-6,
        )
    zeros = torch.zeros(3, dtype=torch.float16, requires_grad=True)
    assert gradients(tr.normalize, [zeros])[0].isfinite().all()


def test_integers_and_arrays_beside_tensors_that_need_gradients():
    x, weight = torch.tensor([[1, 2, 4]], dtype=torch.uint8), torch.ones(3, requires_grad=True)
    assert_near(
        gradients(partial(tr.layer_norm, x), [weight]),
        gradients(partial(tr.layer_norm, x.float()), [weight]),
        1e-6,
    )
    logits = torch.randn(2, 200, requires_grad=True)
    expected = gradients(lambda x: functional.cross_entropy(x, torch.tensor([156, 3])), [logits])
    for target in (torch.tensor([156, 3], dtype=torch.uint8), torch.tensor([3, 156]).numpy()[::-1]):
        assert_near(gradients(partial(tr.cross_entropy, target=target), [logits]), expected, 1e-5)


def test_out_under_compile_runs_outside_the_graph():
    x, out = torch.randn(2, 3, 5)
    torch.compile(lambda x, out: tr.softmax(x + 1, out=out), backend="eager")(x, out)
    assert torch.equal(out, tr.softmax(x + 1))


@pytest.mark.parametrize("length", [4, 100, 300_001])
def test_the_gradient_of_a_product_at_zeros_and_tiny_factors(length):
    x = torch.ones(4, length, dtype=torch.float64)
    x[:, 1], x[1:3, -1], x[2, 0], x[3, 0], x[3, -1] = -3, 0, 0, 1e-200, 1e-200
    expected = torch.zeros_like(x)
    expected[0], expected[0, 1], expected[1, -1], expected[3, [0, -1]] = -3, 1, -3, -3e-200
    (found,) = torch.autograd.grad(tr.prod(x.requires_grad_(), 1).sum(), x)
    torch.testing.assert_close(found, expected, rtol=1e-15, atol=0)


def test_the_gradients_of_a_norm_s_input_and_parameters_share_their_pieces():
    x = torch.randn(4000, 512)
    operands = (x, None, None, None, x[:, 0].contiguous(), None)
    site = Site(norm_backward_all, x, -1, False, None, (1.0,), operands)
    plan = plan_of(site)
    own = [each for each in plan.launches if getattr(each.kernel, "stage", None)]
    assert {each.kernel.stage.op.name for each in own} == {"norm_backward", "parameter_gradients"}
    steps = call_path.plan_of(site, False)["steps"]
    assert steps[0]["turns"] > 1 and plan.scratch_bytes <= x.nbytes / 100 + 2**20


def test_an_empty_batch_gives_the_parameters_zero_gradients():
    x, weight, bias = leaves("layer_norm", (0, 4, 5))
    tr.layer_norm(x, weight, bias).sum().backward()
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * 5
