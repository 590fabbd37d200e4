"""Class weights, label smoothing, probabilities and temperature, against extended precision."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
import torch
from table import assert_close
from torch.nn import functional

import tvm_reduce as tr

LAYOUTS = [
    ((37, 100), 1),
    ((301, 3), 1),
    ((2, 300_007), 1),
    ((3, 21, 130), 1),
    ((70_001, 5), 0),
    ((60_000, 13), 1),
]


def exact_logs(x, axis, temperature):
    """With the largest element's logarithm accurate too."""
    x = x.astype(np.longdouble)
    shifted = (x - x.max(axis, keepdims=True)) / temperature
    rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(rest + ((shifted == 0).sum(axis, keepdims=True) - 1))


def exact_loss(x, target, axis, reduction, weight=None, label_smoothing=0, temperature=1):
    along = [-1 if each == axis else 1 for each in range(x.ndim)]
    weight = 1 if weight is None else weight.astype(np.longdouble).reshape(along)
    if target.ndim < x.ndim:
        target = np.expand_dims(target, axis)
        used, aim = target != -100, target == np.arange(x.shape[axis]).reshape(along)
        divisor = (aim * weight).sum()
    else:
        used, aim, divisor = 1, target, x.size // x.shape[axis]
    shares = (
        (aim * np.longdouble(1 - label_smoothing) + label_smoothing / x.shape[axis]) * weight * used
    )
    losses = -(np.where(shares == 0, 0, exact_logs(x, axis, temperature)) * shares).sum(axis)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / divisor}[reduction]


def drawn(shape, axis, dtype, soft):
    rng = np.random.default_rng(0)
    x, classes = (rng.standard_normal(shape) * 3 + 50).astype(dtype), shape[axis]
    target = rng.integers(classes, size=np.delete(shape, axis))
    target.flat[1::7] = -100
    if soft:
        target = rng.random(shape) * (rng.random(shape) < 0.5)
        target = (target / np.maximum(target.sum(axis, keepdims=True), 0.1)).astype(dtype)
    return x, target, rng.uniform(0.5, 2, classes).astype(dtype)


OPTIONS = [
    {"weight": True},
    {"temperature": 0.3},
    {"weight": True, "label_smoothing": 0.1, "temperature": 2.5},
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda each: "+".join(each))
@pytest.mark.parametrize("soft", [False, True])
def test_losses_and_gradients(options, soft):
    for (shape, axis), reduction in zip(LAYOUTS, itertools.cycle(["mean", "none", "mean", "sum"])):
        dtype = "float64" if shape == (301, 3) else "float32"
        x, target, weight = drawn(shape, axis, dtype, soft)
        own = options | ({"weight": weight} if "weight" in options else {})
        exact = exact_loss(x, target, axis, reduction, **own)
        found = tr.cross_entropy(x, target, axis=axis, reduction=reduction, **own)
        assert found.dtype == dtype
        assert_close(found, exact, exact, slack=2)

        leaf, wide = (torch.tensor(each, requires_grad=True) for each in (x, x.astype("float64")))
        loss = tr.cross_entropy(leaf, torch.tensor(target), axis=axis, reduction=reduction, **own)
        functional.cross_entropy(
            wide.movedim(axis, 1) / options.get("temperature", 1),
            torch.tensor(target).double().movedim(axis, 1) if soft else torch.tensor(target),
            torch.tensor(weight).double() if "weight" in options else None,
            reduction=reduction,
            label_smoothing=options.get("label_smoothing", 0),
        ).sum().backward()
        loss.sum().backward()
        assert (leaf.grad - wide.grad).abs().max() <= 1e-5 * wide.grad.abs().max()


def test_probabilities_and_their_class_weights_have_gradients():
    def loss(x, target, weight):
        return tr.cross_entropy(x, target, weight=weight, label_smoothing=0.1, temperature=0.7)

    inputs = [torch.tensor(each, requires_grad=True) for each in drawn((4, 5), 1, "float64", True)]
    assert torch.autograd.gradcheck(loss, inputs) and torch.autograd.gradgradcheck(loss, inputs)


def test_a_zero_probability_at_a_masked_logit_adds_nothing():
    for length in (3, 100, 400_000):
        x, target = np.full((2, length), -np.inf, "float32"), np.zeros((2, length), "float32")
        x[:, -2:], target[:, -2:], target[1, 0] = 7, 0.5, 1e-30
        losses = tr.cross_entropy(x, target, reduction="none")
        assert losses[0] == pytest.approx(math.log(2), 1e-6) and losses[1] == np.inf


def test_a_confident_weighted_prediction_keeps_its_digits():
    x = torch.tensor([[40.0, 0.0]], requires_grad=True)
    loss = tr.cross_entropy(x, torch.tensor([0]), weight=[3.0, 1.0], reduction="sum")
    loss.backward()
    small = 3 * math.exp(-40)
    np.testing.assert_allclose([loss.item(), *x.grad[0]], [small, -small, small], rtol=1e-5)


def test_half_logits_under_autocast_are_read_in_place():
    x, target, _ = drawn((64, 50_000), 1, "bfloat16", False)
    logits = torch.tensor(x.astype("float32")).bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        kernels = tr.explain(tr.cross_entropy, logits.detach(), torch.tensor(target)).kernels
        loss = tr.cross_entropy(logits, torch.tensor(target))
    assert not [each.name for each in kernels if each.name.startswith("copy_bfloat16")]
    exact = exact_loss(x.astype("float32"), target, 1, "mean")
    assert loss.dtype == torch.float32 and loss.grad_fn.saved_tensors[0].dtype == torch.bfloat16
    assert_close(loss.detach().numpy(), exact, exact, slack=2)


def test_a_weighted_mean_holds_few_losses():
    x, target, weight = drawn((3_000_000, 3), 1, "float32", False)
    tr.cross_entropy(x, target, weight=weight)
    tracemalloc.start()
    tr.cross_entropy(x, target, weight=weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= x.nbytes / 100 + 2**20


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_temperature_in_the_softmax_family(dtype):
    layouts = LAYOUTS[: 4 if dtype == "float32" else 1]
    for (shape, axis), temperature in itertools.product(layouts, (0.07, 30, 1e-30)):
        x = drawn(shape, axis, dtype, False)[0]
        logs = exact_logs(x, axis, temperature)
        total = x.max(axis) / np.longdouble(temperature) - logs.max(axis)
        assert_close(
            tr.softmax(x, axis, temperature=temperature), np.exp(logs), np.exp(logs), slack=2
        )
        assert_close(tr.log_softmax(x, axis, temperature=temperature), logs, np.maximum(1, -logs))
        assert_close(tr.logsumexp(x, axis, temperature=temperature), total, total)


def test_temperature_neither_overflows_nor_cancels():
    assert tr.log_softmax(np.float32([3e38, -3e38]), temperature=4)[1] == np.float32(-1.5e38)
    x = np.log(np.float32([0.2, 0.3, 0.5001])) * np.float32(0.3)
    exact = np.log(np.exp(x.astype(np.longdouble) / 0.3).sum())
    assert_close(tr.logsumexp(x, temperature=0.3), exact, exact)
    weighted = tr.logsumexp(x, temperature=0.3, weights=np.ones(3, "float32"))
    assert_close(weighted, exact, exact)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be"),
        ({"temperature": math.inf}, ValueError, "temperature must be"),
        (
            {"temperature": torch.ones((), requires_grad=True)},
            RuntimeError,
            "temperature needs a gradient",
        ),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be"),
        ({"weight": np.ones(2)}, ValueError, r"weight must have shape \(3,\)"),
        ({"target": np.ones((1, 3))}, ValueError, "probabilities must be"),
        ({"target": np.ones((2, 3), int)}, ValueError, "probabilities must be"),
        ({"target": [0, 3], "weight": np.ones(3)}, IndexError, "target 3"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tr.cross_entropy(np.ones((2, 3), "float32"), **{"target": [0, 1]} | options)
