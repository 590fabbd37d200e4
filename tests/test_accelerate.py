import copy
import pickle

import pytest
import torch
from torch import nn

import tvm_reduce as tr
from tvm_reduce.torch import accelerate, left_alone

MODULES = [
    (nn.BatchNorm1d(6), (8, 6)),
    (nn.BatchNorm1d(6, momentum=None), (8, 6, 5)),
    (nn.BatchNorm2d(6, affine=False), (3, 6, 4, 5)),
    (nn.BatchNorm2d(6, track_running_stats=False), (3, 6, 4, 5)),
    (nn.BatchNorm3d(6), (3, 6, 2, 4, 5)),
    (nn.InstanceNorm1d(6, affine=True), (6, 9)),
    (nn.InstanceNorm2d(6), (3, 6, 4, 5)),
    (nn.InstanceNorm3d(6), (3, 6, 2, 4, 5)),
    (nn.LayerNorm((4, 5), bias=False), (3, 6, 4, 5)),
    (nn.RMSNorm(5), (3, 6, 4, 5)),
    (nn.GroupNorm(2, 6), (3, 6, 4, 5)),
    (nn.Softmax(1), (3, 6, 4, 5)),
    (nn.LogSoftmax(-1), (3, 6, 4, 5)),
]


@pytest.mark.parametrize(("module", "shape"), MODULES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_swapped_module_behaves_like_the_stock_one(module, shape, channels_last):
    torch.manual_seed(0)
    stock = copy.deepcopy(module).double()
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = accelerate(copy.deepcopy(stock))
    assert type(ours) is not type(stock) and isinstance(ours, type(stock))
    for training in (True, True, False):
        x, upstream = torch.randn(2, *shape, dtype=torch.float64)
        if channels_last and len(shape) > 3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        results = []
        for each in (stock, ours):
            y = each.train(training)(x.requires_grad_())
            results.append(
                (
                    y,
                    y.stride(),
                    torch.autograd.grad(y, [x, *each.parameters()], upstream),
                    each.state_dict(),
                )
            )
        torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11)


def test_cross_entropy_loss_with_indices_and_probabilities():
    x = torch.randn(5, 7, 3, dtype=torch.float64)
    for target in (torch.randint(7, (5, 3)), x.softmax(1)):
        stock = nn.CrossEntropyLoss(reduction="none")
        torch.testing.assert_close(accelerate(copy.copy(stock))(x, target), stock(x, target))


def test_hooks_parameters_and_pickling_survive():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4))
    keys, weight, seen = list(model.state_dict()), model[1].weight, []
    hook = model[1].register_forward_hook(lambda *_: seen.append(1))
    assert accelerate(model) is model and tr.torch.accelerate(model) is model
    x = torch.randn(3, 4)
    y = model(x)
    assert (list(model.state_dict()), seen) == (keys, [1]) and model[1].weight is weight
    hook.remove()
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), y)
    assert model.to("meta")(x.to("meta")).shape == (3, 4)


def test_what_the_kernels_lack_is_left_alone_and_listed():
    class Own(nn.LayerNorm): ...

    model = nn.ModuleDict(
        {
            "own": Own(3),
            "smooth": nn.CrossEntropyLoss(label_smoothing=0.1),
            "implicit": nn.Softmax(),
            "tracking": nn.InstanceNorm2d(3, track_running_stats=True),
            "plain": nn.LayerNorm(3),
        }
    )
    before = {name: type(each) for name, each in model.items()}
    accelerate(model)
    unchanged = {name for name, each in model.items() if type(each) is before[name]}
    assert set(left_alone(model)) == unchanged == set(model) - {"plain"}


def test_data_loader_workers_can_call_the_library():
    data = torch.randn(4, 500, 1000)
    expected = [tr.std(each) for each in data]
    loader = torch.utils.data.DataLoader(
        data, batch_size=None, num_workers=2, collate_fn=tr.std, timeout=120
    )
    assert list(loader) == expected


def test_inference_and_training_calls_share_one_backward():
    module, x = accelerate(nn.BatchNorm1d(3, eps=0)), torch.randn(4, 3, requires_grad=True)
    (module.eval()(x) + 0 * module.train()(x)).sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 3))


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_export():
    model, (x, other) = (
        accelerate(nn.Sequential(nn.LayerNorm(3), nn.Softmax(1))),
        torch.randn(2, 4, 3),
    )
    for captured in (torch.jit.trace(model, x), torch.export.export(model, (x,)).module()):
        assert torch.equal(captured(other), model(other))
