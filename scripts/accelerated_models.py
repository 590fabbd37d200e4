"""Whole models, stock against `accelerate` and `enable`: do they agree, and which is faster?"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from bench import models
from bench.report import table
from torch import Tensor, nn

import tvm_reduce as tr
import tvm_reduce.torch

FEWEST_ROUNDS = 3
# Whether the model is accelerated, and whether the operators are enabled.
VARIANTS = {
    "stock": (False, False),
    "accelerate": (True, False),
    "enable": (False, True),
    "both": (True, True),
}


class Case(NamedTuple):
    name: str
    step: str
    load: Callable[[], tuple[nn.Module, Tensor]]
    batch: int


def channels_last() -> tuple[nn.Module, Tensor]:
    return tuple(each.to(memory_format=torch.channels_last) for each in models.resnet())


CASES = (
    Case("SmolLM2-135M, bfloat16", "scoring", models.smollm, 4),
    Case("detr-resnet-50", "inference", models.detr, 1),
    Case("resnet-50", "inference", models.resnet, 4),
    Case("resnet-50", "training", models.resnet, 2),
    Case("resnet-50, channels last", "inference", channels_last, 4),
    Case("resnet-50, channels last", "training", channels_last, 2),
    Case("distilgpt2", "scoring", models.gpt, 1),
    Case("distilgpt2", "training", models.gpt, 1),
)


def run(model: nn.Module, x: Tensor, step: str, enabled: bool = False) -> list[Tensor]:
    """The logits, and then the loss or, in training, the gradients."""
    torch.manual_seed(0)  # For dropout.
    labels = torch.arange(len(x)) if x.is_floating_point() else x
    with tr.torch.enable() if enabled else nullcontext(), torch.set_grad_enabled(model.training):
        if step == "inference":
            return [model(x).logits]
        output = model(x, labels=labels)
        if step == "scoring":
            return [output.logits, output.loss]
        return [output.logits.detach(), *torch.autograd.grad(output.loss, [*model.parameters()])]


def next_token_loss(logits: Tensor, labels: Tensor, **_: object) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def reference(stock: nn.Module, x: Tensor, step: str) -> list[Tensor]:
    """From the stock model in the next wider dtype."""
    wider = torch.float32 if stock.dtype == torch.bfloat16 else torch.float64
    model = copy.deepcopy(stock).to(wider)
    if x.is_floating_point():
        return run(model, x.to(wider), step)
    model.loss_function = next_token_loss  # Its own works in float32, whatever the logits are.
    return run(model, x, step)


def error(found: list[Tensor], exact: list[Tensor]) -> float:
    """The larger relative error, in the 2-norm, of the logits and of all the rest."""

    def norm(tensors: list[Tensor]) -> float:
        return sum(float(each.square().sum()) for each in tensors) ** 0.5

    gaps = [ours - wanted for ours, wanted in zip(found, exact, strict=True)]
    parts = (slice(1), slice(1, None))
    errors = [norm(gaps[part]) / norm(exact[part]) for part in parts if exact[part]]
    return math.inf if math.isnan(sum(errors)) else max(errors)


def measure(case: Case, options: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether every variant is about as accurate as stock."""
    stock, x = case.load()
    stock, x = stock.train(case.step == "training"), x[: case.batch]
    exact = reference(stock, x, case.step)
    # Shared parameters, so that where they lie in memory favours neither model.
    shared = {id(each): each for each in stock.parameters()}
    pair = (stock, tr.torch.accelerate(copy.deepcopy(stock, shared)))
    if options.compile:
        torch.compiler.reset()
        pair = tuple(torch.compile(each) for each in pair)
    calls = {
        name: partial(run, pair[accelerated], x, case.step, enabled)
        for name, (accelerated, enabled) in VARIANTS.items()
    }
    errors: dict[str, float] = {}
    clock = time.process_time if options.one_thread else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, end = list(calls), time.perf_counter() + options.seconds
    while len(times["stock"]) < FEWEST_ROUNDS or time.perf_counter() < end:
        for name in order:
            # The first call of a turn pays for the state in which another variant left the heap.
            errors[name] = max(errors.get(name, 0), error(calls[name](), exact))
            start = clock()
            calls[name]()
            times[name].append(clock() - start)
        order = order[1:] + order[:1]
    own = times.pop("stock")
    gains = [median(a / b for a, b in zip(own, each)) for each in times.values()]
    row = [case.name, case.step, f"{median(own) * 1e3:.0f}", *(f"{each:.2f}x" for each in gains)]
    of_stock, worst = errors.pop("stock"), max(errors.values())
    return [*row, f"{of_stock:.0e}", f"{worst:.0e}"], worst <= 3 * of_stock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[""], help="how their names start")
    parser.add_argument("--compile", action="store_true", help="run under torch.compile")
    parser.add_argument("--seconds", type=float, default=5, help="of timing, for each row")
    parser.add_argument("--one-thread", action="store_true", help="and count CPU time")
    options = parser.parse_args()
    starts = tuple(each.lower() for each in options.models)
    if not (cases := [case for case in CASES if case.name.lower().startswith(starts)]):
        parser.error(f"the models are {'; '.join(dict.fromkeys(case.name for case in CASES))}")
    if options.one_thread:
        torch.set_num_threads(1)
        tr.set_num_threads(1)
    rows, are_right = zip(*(measure(case, options) for case in cases))
    header = ("Model", "Step", "Stock (ms)", "`accelerate`", "`enable`", "Both")
    print(table((*header, "Stock's error", "Our error"), rows))
    print("\nErrors are against the stock model in the next wider dtype.")
    if not all(are_right):
        raise SystemExit("An error is over three times that of the stock model.")


if __name__ == "__main__":
    main()
