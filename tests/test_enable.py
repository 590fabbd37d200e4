"""`enable`: large and odd inputs, the switch itself, and the rest of PyTorch on top of it."""

import math
import threading
from functools import partial

import pytest
import torch
from enabled import assert_same, ours_at_any_size, watching
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tvm_reduce.runtime import compiled
from tvm_reduce.store.libraries import CannotBuild
from tvm_reduce.torch import disable, enable
from tvm_reduce.torch.aten.replacements import REPLACEMENTS

aten = torch.ops.aten


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def outcome(function, *tensors):
    """The results, and the gradients of the first."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    found = tree_leaves(function(*leaves))
    if not found[0].requires_grad:
        return found
    upstream = noise(*found[0].shape, seed=9).bfloat16().to(found[0].dtype)
    return [*found, *torch.autograd.grad(found[0], leaves, upstream)]


def compare(function, *tensors, context=watching):
    """Returns the operators that our kernels served."""
    with context() as ran:
        ours = outcome(function, *tensors)
    exact = outcome(function, *(each.double() for each in tensors))
    assert_same(ours, outcome(function, *tensors), exact)
    return ran


def batch_norm(x, weight, bias, training):
    mean, var = (noise(len(weight), seed=seed).bfloat16().abs().to(weight) for seed in (3, 4))
    return functional.batch_norm(x, mean, var, weight, bias, training, 0.3), mean, var


REDUCTIONS = {
    "sum.dim_IntList": lambda x: x.sum(1),
    "mean.dim": lambda x: x.mean(1, keepdim=True),
    "nansum": lambda x: x.nansum(1),
    "prod.dim_int": lambda x: x.bfloat16().prod(1),
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(1),
    "max": torch.max,
    "min": torch.min,
    "max.dim": lambda x: x.max(1),
    "min.dim": lambda x: x.min(1, keepdim=True),
    "aminmax": lambda x: x.detach().aminmax(dim=1),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(keepdim=True),
    "var.correction": lambda x: x.var(1),
    "std.correction": lambda x: x.std(1, correction=0.5),
    "logsumexp": lambda x: x.logsumexp(1),
    "linalg_vector_norm": lambda x: x.norm(dim=1),
    "norm.ScalarOpt_dim": lambda x: aten.norm(x, None, [1]),
    "_softmax": lambda x: x.softmax(1),
    "_log_softmax": lambda x: x.log_softmax(1),
}
CHANNEL_NORMS = {
    "group": lambda x, *parameters: functional.group_norm(x, 4, *parameters),
    "training": lambda *tensors: batch_norm(*tensors, training=True),
    "inference": lambda *tensors: batch_norm(*tensors, training=False),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
}
IMAGES = (8, 32, 24, 48)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_large_reductions(name, layout):
    assert name in compare(REDUCTIONS[name], LAYOUTS[layout](noise(*IMAGES)))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_nan_infinities_ties_and_zeros(name):
    x = noise(9, 40).round()
    x[0], x[1], x[2], x[3] = -math.inf, math.nan, -0.0, 1
    x[4, 7], x[5, 3::9], x[6, ::2], x[7, 5:8] = math.inf, math.nan, -math.inf, math.inf
    x[7, 20] = -math.inf
    assert name in compare(REDUCTIONS[name], x, context=ours_at_any_size)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_masked_row_spreads_nan_even_if_nothing_uses_it(function):
    x = noise(9, 40).index_fill(1, torch.tensor(0), -math.inf)
    assert len(compare(lambda x: function(x, 0)[:, 1], x, context=ours_at_any_size)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CHANNEL_NORMS)
def test_large_channel_norms_with_float32_parameters(name, layout, dtype):
    x, weight, bias = LAYOUTS[layout](noise(*IMAGES)), noise(32, seed=1), noise(32, seed=2)
    ran = compare(CHANNEL_NORMS[name], x.to(dtype), weight, bias)
    norms = [each for each in ran if each.startswith("native")]
    if layout == "transposed":
        assert not norms
    elif dtype == torch.bfloat16:
        assert len(norms) == 2
    else:
        assert len(norms) == (name == "training" or (name == "group" and layout != "channels-last"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_layer_and_rms_norm(layout, dtype):
    x, weight, bias = LAYOUTS[layout](noise(*IMAGES)), noise(48, seed=1), noise(48, seed=2)
    ran = compare(
        lambda x, *p: torch.native_layer_norm(x, [48], *p, 0.1), x.to(dtype), weight, bias
    )
    assert "native_layer_norm" in ran
    assert ("native_layer_norm_backward" in ran) == (dtype == torch.bfloat16)
    ran = compare(lambda x, w: functional.rms_norm(x, [48], w), x.to(dtype), weight.to(dtype))
    assert ("_fused_rms_norm" in ran) == (layout == "contiguous")


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "no dimensions": lambda x: x.sum([]),
    "a dimension twice": lambda x: x.sum([1, -1]),
    "no such dimension": lambda x: x.softmax(2),
    "a scalar": lambda x: x[0, 0].var(0, correction=0),
    "no elements": lambda x: x[:0].amax(0),
    "no freedom": lambda x: x.var(1, correction=40),
    "complex correction": lambda x: x.var(1, correction=1j),
    "a NaN order": lambda x: torch.linalg.vector_norm(x, math.nan),
    "integers": lambda x: x.int().sum(1),
    "mean of integers": lambda x: x.int().mean(1),
    "complex": lambda x: torch.complex(x, x + 1).conj().sum(1),
    "negated": lambda x: torch._neg_view(x).amax(1),
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape).logsumexp(1),
    "wider result": lambda x: x.sum(1, dtype=torch.float64),
    "subclass": lambda x: x.as_subclass(Tagged).sum(1),
    "broadcast": lambda x: x[:1].expand(5, 40).softmax(1),
    "another device": lambda x: torch.inference_mode()(torch.rms_norm)(x.to("meta"), [40]),
    "sparse": lambda x: x.to_sparse().sum(),
    "wrong weight": lambda x: functional.layer_norm(x, [40], x[0, :1]),
    "double weight": lambda x: functional.layer_norm(x, [40], x[0].double()),
    "negative eps": lambda x: functional.rms_norm(x + 5, [40], eps=-0.5),
    "one value per channel": lambda x: torch.native_batch_norm(x[:1], *[None] * 4, True, 0.1, 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_calls(name):
    def attempt():
        try:
            return tree_leaves(UNUSUAL[name](noise(9, 40)))
        except Exception as error:
            return type(error), str(error)

    with ours_at_any_size():
        ours = attempt()
    stock = attempt()
    if isinstance(stock, tuple):
        assert ours == stock
    else:
        assert list(map(type, ours)) == list(map(type, stock))
        torch.testing.assert_close(ours, stock, equal_nan=True, check_stride=True)


def is_enabled():
    """Only our sum does not overflow on the way."""
    x = torch.full((2, 1 << 14), 3e38)
    x[1] *= -1
    return bool(x.sum().isfinite())


def test_the_switch_nests_and_repeats():
    states = [is_enabled()]
    with enable():
        with enable():
            states.append(is_enabled())
        with disable():
            states.append(is_enabled())
        states.append(is_enabled())
    states.append(is_enabled())
    for switch in (enable, enable, disable, disable):
        switch()
        states.append(is_enabled())
    assert states == [False, True, False, True, False, True, True, False, False]


def test_small_calls_run_the_stock_kernel():
    with watching() as ran:
        noise(REPLACEMENTS["amax"].least[torch.float32] - 1).amax()
    assert not ran


def test_switching_while_other_threads_compute():
    x, is_done, errors = noise(*IMAGES), threading.Event(), []
    expected = x.double().sum(1)

    def compute():
        while not is_done.is_set():
            errors.append(float((x.sum(1) - expected).abs().max()))

    def toggle():
        for _ in range(40):
            enable()
            disable()

    workers, togglers = ([threading.Thread(target=job) for _ in "ab"] for job in (compute, toggle))
    for each in workers + togglers:
        each.start()
    for each in togglers:
        each.join()
    is_done.set()
    for each in workers:
        each.join()
    assert max(errors) < 1e-5 and not is_enabled()


def test_a_kernel_that_cannot_be_built_is_tried_once(monkeypatch):
    tries = []

    def refuse(call):
        tries.append(call)
        raise CannotBuild("no compiler")

    monkeypatch.setattr(compiled, "run_plain", refuse)
    x = noise(*IMAGES)
    with enable():
        found = [x.var(1), x.var(1)]
    assert len(tries) == 1 and all(torch.equal(each, x.var(1)) for each in found)


def test_backward_may_follow_disable():
    x = noise(9, 40).requires_grad_()
    with enable():
        result = functional.rms_norm(x, [40])
    (ours,) = torch.autograd.grad(result[0, 0], x)
    torch.testing.assert_close(ours, *torch.autograd.grad(functional.rms_norm(x, [40])[0, 0], x))


def test_no_warning_and_workers_and_exit(python):
    code = """
        import warnings, torch, tvm_reduce.torch
        warnings.simplefilter("error")
        tvm_reduce.torch.enable()
        x = torch.arange(1 << 17).float().view(4, -1)
        x.amax(1)
        warnings.filterwarnings("ignore", ".*use of fork")
        forking = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(x, **forking, collate_fn=lambda b: b[0].amax())
        print([int(each) + 1 >> 15 for each in loader])
    """
    assert python(code) == "[1, 2, 3, 4]"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(noise(40, seed=1))

    def forward(self, x):
        x = functional.rms_norm(x, [40], self.weight) + functional.layer_norm(x, [40], self.weight)
        return x.log_softmax(-1).var(-1).sum() + x.softmax(-1).amax(-1).mean()


def in_mode(model, x):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    with Passing():
        return outcome(model, x)


def profiled(model, x):
    with torch.profiler.profile() as profile:
        result = model(x)
    assert {"aten::_log_softmax", "aten::var"} <= {each.name for each in profile.events()}
    return result


USES = {
    "vmap": lambda model, x: torch.vmap(torch.func.grad(model))(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "hessian": lambda model, x: torch.func.hessian(model)(x[0]),
    "jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "export": lambda model, x: torch.export.export(model, (x + 1,)).module()(x),
    "compile": lambda model, x: outcome(
        torch.compile(model, backend="aot_eager", fullgraph=True), x
    ),
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "checkpoint": lambda model, x: outcome(partial(checkpoint, model, use_reentrant=False), x),
    "autocast": lambda model, x: outcome(torch.autocast("cpu")(model), x),
    "dispatch mode": in_mode,
    "profiler": profiled,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", USES)
def test_the_rest_of_pytorch(name):
    torch.compiler.reset()
    with ours_at_any_size() as ran:
        ours = USES[name](Model(), noise(9, 40))
    assert "_log_softmax" in ran
    torch.compiler.reset()
    torch.testing.assert_close(ours, USES[name](Model(), noise(9, 40)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_exported_graphs_are_those_of_stock():
    def graphs():
        program = torch.export.export(Model(), (noise(9, 40),))
        return [each.graph_module.code for each in (program, program.run_decompositions())]

    with enable():
        ours = graphs()
    assert ours == graphs()


def test_compile_traces_nothing_of_ours():
    graphs, x = [], noise(*IMAGES)

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x.sum(1), torch.rms_norm(x, [48])

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def frames_seen():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.compile(lambda x: eager(x), backend=backend)(x)
        return torch._dynamo.utils.counters["frames"]["total"]

    with watching() as ran:
        ours = frames_seen()
    assert ran == {"sum.dim_IntList", "_fused_rms_norm"}
    assert ours == frames_seen() and not graphs
