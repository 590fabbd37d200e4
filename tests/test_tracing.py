"""The functions under `torch.compile` and `torch.export`, with sizes that are not known."""

import pytest
import torch
from test_autograd import ALL, KERNELS, assert_near, gradients, leaves

import tvm_reduce as tr


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", [*KERNELS, "var keepdims", "mean", "max", "norm 1.5", "normalize 2", "batch_norm"]
)
def test_dynamic_shapes_and_numbers(name):
    function = ALL[name][0]
    compiled = torch.compile(
        lambda *inputs: function(*inputs), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for shape in ((3, 4, 5), (7, 6, 9)):
        inputs = leaves(name, shape)
        assert_near(gradients(compiled, inputs), gradients(function, inputs), 1e-12)


def test_arguments_that_change_between_calls():
    def step(x, order, eps, temperature):
        shares = tr.softmax(tr.layer_norm(x, eps=eps), temperature=temperature)
        return tr.vector_norm(shares, order) + tr.max(x, initial=0.5)

    compiled, (x,) = torch.compile(step, fullgraph=True, backend="aot_eager"), leaves("softmax")
    for arguments in ((2, 1e-5, 0.5), (3, 1e-3, 0.7), (1.5, 0.1, 2.0), (2.5, 0.2, 1.0)):
        assert compiled(x, *arguments) == step(x, *arguments)


@pytest.mark.parametrize(
    "function",
    [
        tr.mean,
        lambda x: tr.var(x, 0),
        lambda x: tr.max(x, 1),
        lambda x: tr.vector_norm(x, 2, 0),
        tr.softmax,
        tr.layer_norm,
        lambda x: tr.batch_norm(x, training=True),
        lambda x: tr.cross_entropy(x, x.detach().argmin(1)),
    ],
)
def test_sizes_that_depend_on_the_data(function):
    def step(x):
        return function(x[x[:, 0] > 0])

    inputs = leaves("softmax", (30, 6))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_near(gradients(compiled, inputs), gradients(step, inputs), 1e-12)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("name", [*KERNELS, "var", "batch_norm"])
def test_a_program_exported_without_gradients_has_them(name):
    function, inputs = ALL[name][0], leaves(name)
    with torch.no_grad():
        program = torch.export.export(Calling(function), tuple(each.detach() for each in inputs))
    assert_near(gradients(program.module(), inputs), gradients(function, inputs), 1e-12)


@pytest.mark.parametrize("name", [*KERNELS, "var", "max", "prod", "batch_norm", "normalize 2"])
def test_a_vectorised_jacobian(name):
    jacobians = (
        torch.autograd.functional.jacobian(ALL[name][0], tuple(leaves(name)), vectorize=each)
        for each in (True, False)
    )
    assert_near(*jacobians, 1e-13)
