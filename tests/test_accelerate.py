import pickle

import pytest
import torch
from accelerating import assert_same, at_any_size, kernels, outcome, pair  # noqa: F401
from torch import nn

import tvm_reduce as tr
from tvm_reduce.torch import accelerate, fallback, left_alone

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
    stock, ours = pair(module)
    is_served = not (channels_last and isinstance(module, nn.GroupNorm))
    assert type(ours) is not type(stock) and isinstance(ours, type(stock))
    for training in (True, True, False):
        x, upstream = torch.randn(2, *shape, dtype=torch.float64)
        if channels_last and len(shape) > 3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        results = []
        for each in (stock, ours):
            with kernels(run=each is ours and is_served):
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


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"weight": torch.ones(7), "label_smoothing": 0.1}],
    ids=["none", "weighted"],
)
def test_cross_entropy_loss_with_indices_and_probabilities(options, is_soft):
    x = torch.randn(5, 7, 3, dtype=torch.float64, requires_grad=True)
    target = torch.randn_like(x).softmax(1) if is_soft else torch.randint(7, (5, 3))
    stock, ours = pair(nn.CrossEntropyLoss(**options))
    with kernels():
        losses = ours(x, target), stock(x, target)
    assert_same(*((each, torch.autograd.grad(each.square().sum(), x)) for each in losses))


def test_small_inputs_run_the_stock_code(monkeypatch):
    monkeypatch.undo()
    fewest, with_gradients = fallback.FEWEST["layer_norm"]
    module = accelerate(nn.LayerNorm(64)).double()
    for size, has_gradients, is_served in (
        (fewest - 64, False, False),
        (fewest, False, True),
        (with_gradients - 64, True, False),
        (with_gradients, True, True),
    ):
        with torch.set_grad_enabled(has_gradients), kernels(run=is_served):
            module(torch.randn(size // 64, 64, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "shape"), MODULES, ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_odd_inputs_get_the_stock_result_or_error(module, shape, training):
    stock, ours = (each.train(training) for each in pair(module))
    x = torch.randn(shape, dtype=torch.float64)
    shapes = [(), (6,), (1, 6), (1, 6, 1), (1, 6, 1, 1), (0, *shape[1:]), (*shape, 2)]
    shapes += [(3, 1, *shape[2:]), (3, 7, *shape[2:]), (*shape[:-1], 1)]
    inputs = [torch.randn(each, dtype=torch.float64) for each in shapes]
    inputs += [x.long(), x > 0, x.cdouble(), x.to_sparse(), x.numpy(), None]
    if module.state_dict():
        inputs += [x.float(), x.bfloat16()]
    for each in inputs:
        assert_same(outcome(ours, each), outcome(stock, each), equal_nan=True)
        assert_same(ours.state_dict(), stock.state_dict(), equal_nan=True)


def test_odd_targets_and_options_get_the_stock_result_or_error():
    x, target = torch.randn(4, 3, dtype=torch.float64), torch.tensor([0, 2, 1, 1])
    soft = torch.randn_like(x).softmax(1)
    targets = [target + 1, target - 1, target * 0 - 100, target[:1], target[:, None], target[0]]
    targets += [target.int(), target.byte(), target.double(), target.tolist(), None]
    targets += [soft.float(), soft[:1], soft.long(), soft.clone().requires_grad_()]
    cases = [({}, each) for each in targets] + [({"ignore_index": 1}, soft)]
    weights = [x[0].float(), x[0, :1], x[:1], x[0].clone().requires_grad_()]
    cases += [({"weight": each}, target) for each in weights]
    cases += [({"label_smoothing": 2.0}, target), ({"reduction": "all"}, target)]
    for options, each in cases:
        stock, ours = nn.CrossEntropyLoss(**options), accelerate(nn.CrossEntropyLoss(**options))
        assert_same(outcome(ours, x, each), outcome(stock, x, each), equal_nan=True)


def test_autocast_gives_the_stock_dtypes():
    x, target = torch.randn(4, 8).bfloat16(), torch.arange(4)
    for module, others in ((nn.LayerNorm(8), ()), (nn.CrossEntropyLoss(), (target,))):
        stock, ours = pair(module, torch.float32)
        with torch.no_grad(), torch.autocast("cpu"), kernels():
            assert_same(ours(x, *others), stock(x, *others))


def test_a_loss_may_use_the_running_variance():
    x, results = torch.randn(8, 6, dtype=torch.float64, requires_grad=True), []
    with kernels():
        for module in pair(nn.BatchNorm1d(6)):
            loss = (module(x).square() * module.running_var).sum() + module(2 * x)[0].sum()
            results.append(torch.autograd.grad(loss, [x, *module.parameters()]))
    assert_same(*results)


def test_running_statistics_may_be_switched_on_afterwards():
    x, results = torch.randn(3, 6, 4, 5, dtype=torch.float64), []
    for module in pair(nn.InstanceNorm2d(6)):
        module.track_running_stats = True
        module.running_mean, module.running_var = x.new_zeros(6), x.new_ones(6)
        results.append((module(x), module.eval()(x), module.state_dict()))
    assert_same(*results)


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
            "local": nn.LocalResponseNorm(2),
            "shared": nn.SyncBatchNorm(3),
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
    module, x = accelerate(nn.BatchNorm1d(3, eps=1e-20)), torch.randn(4, 3, requires_grad=True)
    with kernels():
        (module.eval()(x) + 0 * module.train()(x)).sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 3))
