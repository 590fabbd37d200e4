"""Stock against accelerated models: do they agree over some training steps, and which is faster?"""

import copy
import time
from functools import partial
from statistics import median

import torch
from bench import models
from bench.report import table
from bench.timing import seconds_per_call
from torch import nn

from tvm_reduce.torch import accelerate

STEPS = 3
ROUNDS = 7


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.loss = model, nn.CrossEntropyLoss()

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.model(x).logits.flatten(0, -2)
        target = torch.arange(len(x)) if x.is_floating_point() else x.roll(-1, 1).flatten()
        return logits, self.loss(logits, target)


def trained(model: nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    """The last step's outputs and gradients, and the running statistics, in float64.

    In float32, a ReLU that flips on a rounding error would hide any real difference.
    """
    model, x = copy.deepcopy(model).double().train(), x.double() if x.is_floating_point() else x
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    torch.manual_seed(0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits, loss = model(x[:2])
        loss.backward()
        optimizer.step()
    running = [each for name, each in model.named_buffers() if "running" in name] or [torch.ones(1)]
    return [
        torch.cat([each.detach().flatten() for each in group])
        for group in ([logits], [p.grad for p in model.parameters()], running)
    ]


def difference(ours: torch.Tensor, stock: torch.Tensor) -> str:
    return f"{float((ours - stock).abs().max() / stock.abs().max()):.0e}"


def run(model: nn.Module, *inputs: torch.Tensor) -> None:
    with torch.set_grad_enabled(model.training):
        result = model(*inputs)
    if model.training:
        result = result[1] if isinstance(result, tuple) else result
        torch.autograd.grad(
            result,
            [each for each in (*inputs, *model.parameters()) if each.requires_grad],
            result.detach(),
        )


def gains(stock: nn.Module, ours: nn.Module, x: torch.Tensor) -> list[str]:
    """For the swapped layers on the inputs that they really get, and for the whole model."""
    layers, inputs = (
        [
            pair
            for pair in zip(stock.modules(), ours.modules())
            if type(pair[0]) is not type(pair[1])
        ],
        {},
    )
    hooks = [layer.register_forward_pre_hook(inputs.__setitem__) for layer, _ in layers]
    with torch.no_grad():
        stock(x)
    for hook in hooks:
        hook.remove()
    in_layers = [0.0, 0.0]
    for pair in layers:
        own = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs[pair[0]]]
        calls = [partial(run, layer, *own) for layer in pair]
        rounds = [[seconds_per_call(call, 0.01) for call in calls] for _ in range(5)]
        in_layers = [so_far + median(times) for so_far, times in zip(in_layers, zip(*rounds))]
    whole: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for side, model in enumerate((stock, ours)):
            start = time.perf_counter()
            run(model, x)
            whole[side].append(time.perf_counter() - start)
    return [
        f"{a * 1e3:.1f} / {b * 1e3:.1f} ms, {a / b:.2f}x"
        for a, b in (in_layers, map(median, whole))
    ]


def main() -> None:
    (resnet, images), (gpt, tokens) = models.resnet(), models.gpt()
    last = {"memory_format": torch.channels_last}
    agreement, speed = [], []
    for name, model, x in (
        ("resnet-50", resnet, images),
        ("resnet-50, channels last", copy.deepcopy(resnet).to(**last), images.to(**last)),
        ("distilgpt2", gpt, tokens),
    ):
        stock = WithLoss(model)
        ours = accelerate(copy.deepcopy(stock))
        with torch.no_grad():
            plain = difference(ours.eval()(x)[0], stock.eval()(x)[0])
        agreement.append((name, plain, *map(difference, trained(ours, x), trained(stock, x))))
        for training in (False, True):
            speed.append(
                (
                    name,
                    "training" if training else "inference",
                    *gains(stock.train(training), ours.train(training), x),
                )
            )
    print(
        table(
            ("Model", "float32 outputs", "Trained: outputs", "Gradients", "Running statistics"),
            agreement,
        ),
        end="\n\n",
    )
    print(
        table(("Model", "Step", "Swapped layers, stock / ours", "Whole model, stock / ours"), speed)
    )


if __name__ == "__main__":
    main()
