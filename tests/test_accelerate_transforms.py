"""Whatever PyTorch can do with a stock model, it can do with the accelerated one."""

import onnx
import pytest
import torch
from accelerating import assert_same, at_any_size, kernels, pair  # noqa: F401
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from transformers.models.llama.modeling_llama import LlamaRMSNorm

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (2, 4, 3, 5)
MODULES = [
    nn.BatchNorm2d(4, track_running_stats=False),
    nn.BatchNorm2d(4).eval(),
    nn.InstanceNorm2d(4, affine=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm(5),
    nn.RMSNorm(5, eps=1e-6),
    nn.Softmax(-1),
    nn.LogSoftmax(-1),
]


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = nn.CrossEntropyLoss(reduction="none")
        self.register_buffer("target", torch.arange(30).view(2, 3, 5) % 4)

    def forward(self, x):
        return self.loss(x, self.target)


def whole_models():
    """Every kind of swapped module in one, in float32."""
    layers = (*MODULES[1:], LlamaRMSNorm(5), DetrFrozenBatchNorm2d(4), Scored())
    return pair(nn.Sequential(*layers).eval(), torch.float32)


def through_dual(module, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))))


def of_parameters(module, x):
    def loss(parameters):
        return torch.func.functional_call(module, parameters, x).sin().sum()

    return torch.func.grad(loss)(dict(module.named_parameters()))


class Tagged(torch.Tensor): ...


def on_subclass(module, x):
    result = module(x.as_subclass(Tagged))
    assert type(result) is Tagged
    return result.as_subclass(torch.Tensor)


def on_wrapper(module, x):
    result = module(TwoTensor(x, x.cos()))
    return result.a, result.b


def on_fake(module, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        result = module(mode.from_tensor(x))
    return result.shape, result.stride()


def under_a_mode(module, x):
    with FlopCounterMode(display=False):
        return module(x)


STOCK_CODE = {
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sin().sum())(x),
    "grad of parameters": of_parameters,
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x.cos(),)),
    "jacrev": lambda module, x: torch.func.jacrev(module)(x),
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, x.cos()])),
    "functionalize": lambda module, x: torch.func.functionalize(module)(x),
    "forward mode": through_dual,
    "subclass": on_subclass,
    "wrapper subclass": on_wrapper,
    "fake": on_fake,
    "dispatch mode": under_a_mode,
}


def second_derivative(module, x):
    inputs = [x.requires_grad_(), *module.parameters()]
    (first,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), inputs, materialize_grads=True)


def from_wrapper(module, x):
    y = module(x.requires_grad_())
    (found,) = torch.autograd.grad(y, x, TwoTensor(y.detach().sin(), y.detach().cos()))
    return found.a, found.b


def batched_by_vmap(module, x):
    y = module(x.requires_grad_())
    upstream = torch.stack([y.detach().sin(), y.detach().cos()])
    return torch.vmap(lambda each: torch.autograd.grad(y, x, each, retain_graph=True))(upstream)


def checkpointed(module, x):
    y = checkpoint(module, x.requires_grad_(), use_reentrant=False)
    return torch.autograd.grad(y.sin().sum(), x)


OUR_FORWARD = {
    "second derivative": second_derivative,
    "vectorised jacobian": lambda module, x: torch.autograd.functional.jacobian(
        module, x, vectorize=True
    ),
    "backward under vmap": batched_by_vmap,
    "subclass gradient": from_wrapper,
    "checkpoint": checkpointed,
}


each_module = pytest.mark.parametrize(
    "module", [*MODULES, Scored()], ids=lambda each: type(each).__name__
)


@each_module
def test_a_gradient_that_only_stands_for_zeros(module):
    # That of `sgn` has no data. The stock group norm returns unwritten memory for it.
    x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    with kernels():
        pair(module)[1](x).sgn().sum().backward()
    assert_same(x.detach() + x.grad, x.detach(), rtol=0, atol=0)


@each_module
def test_a_vectorised_hessian(module):
    def hessian(module, vectorize):
        return torch.autograd.functional.hessian(
            lambda x: module(x).sin().sum(), x, vectorize=vectorize
        )

    (stock, ours), x = pair(module), torch.randn(SHAPE, dtype=torch.float64)
    with kernels():  # The stock group norm fails when this is vectorised.
        assert_same(hessian(ours, True), hessian(stock, False), rtol=1e-9, atol=1e-9)


@each_module
@pytest.mark.parametrize("use", STOCK_CODE | OUR_FORWARD)
def test_each_module_under(use, module):
    (stock, ours), x = pair(module), torch.randn(SHAPE, dtype=torch.float64)
    function = (STOCK_CODE | OUR_FORWARD)[use]
    with kernels(run=use in OUR_FORWARD):
        found = function(ours, x.clone())
    assert_same(found, function(stock, x.clone()), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("use", STOCK_CODE)
def test_norms_of_transformers_under(use):
    stock, ours = pair(nn.Sequential(DetrFrozenBatchNorm2d(4), LlamaRMSNorm(5)), torch.float32)
    x = torch.randn(SHAPE)
    with kernels(run=False):
        assert_same(STOCK_CODE[use](ours, x), STOCK_CODE[use](stock, x), rtol=0, atol=0)


def test_a_zero_tensor_as_input():
    x = torch._efficientzerotensor(SHAPE, dtype=torch.float64)
    stock, ours = pair(nn.LayerNorm(5))
    assert_same(ours(x), stock(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    x, other = torch.randn(2, *SHAPE)
    graphs = []
    for model in whole_models():
        if not dynamo:  # This exporter has no rule for PyTorch's RMS norm.
            del model[4]
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
        graphs.append(onnx.load(tmp_path / "model.onnx"))
    stock, ours = ([node.op_type for node in each.graph.node] for each in graphs)
    assert ours == stock
    assert_same(*(ReferenceEvaluator(each).run(None, {"x": other.numpy()}) for each in graphs))


CAPTURES = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(
        model, backend="aot_eager", fullgraph=True, dynamic=True
    ),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_captured_graph_has_the_stock_code(capture):
    (stock, ours), (x, other) = whole_models(), torch.randn(2, *SHAPE)
    with kernels(run=False):
        found = CAPTURES[capture](ours, x)(other)
    assert_same(found, stock(other))


def test_fx_gives_the_stock_graph():
    stock, ours = (torch.fx.symbolic_trace(each) for each in whole_models())
    assert ours.code == stock.code
    x = torch.randn(SHAPE)
    with kernels():
        assert_same(ours(x), stock(x), rtol=1e-4, atol=1e-4)


def test_dtensor():
    from torch import distributed
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # This backend opens no socket, and with one rank there is nothing to send.
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh, x, results = distributed.init_device_mesh("cpu", (1,)), torch.randn(4, 5), []
        layers = nn.Sequential(nn.LayerNorm(5), LlamaRMSNorm(5), nn.RMSNorm(5), nn.Softmax(1))
        for model in pair(layers, torch.float32):
            y = distribute_module(model, mesh)(distribute_tensor(x, mesh, [Shard(0)]))
            y.square().sum().backward()
            results.append([y.to_local(), *(each.grad.to_local() for each in model.parameters())])
        assert_same(*results, rtol=0, atol=0)
    finally:
        distributed.destroy_process_group()
