"""The five core kernels on a ResNet's activations and a language model's states and logits."""

from functools import partial

import torch
from bench import models
from bench.cases import Case
from bench.libraries import our_function, torch_formula
from bench.report import table
from bench.timing import seconds_per_call


def largest_error(results, exact, floor: float) -> float:
    """Relative to each exact value, or to `floor` where that is larger."""
    found, wanted = (each[-1] if isinstance(each, tuple) else each for each in (results, exact))
    return float(((found - wanted).abs() / wanted.abs().clamp(min=floor)).max())


@torch.no_grad()
def main() -> None:
    resnet, images = models.resnet()
    norm = resnet.resnet.encoder.stages[0].layers[0].layer[2].normalization
    seen = []
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    classes = resnet(images).logits
    nchw, nhwc = seen[0], seen[0].permute(0, 2, 3, 1).contiguous()
    gpt, tokens = models.gpt()
    output = gpt(tokens, output_hidden_states=True)
    hidden, logits = output.hidden_states[3], output.logits[0]

    rows = []
    for source, op, axis, *tensors in (
        ("distilgpt2 hidden states", "vector_norm", -1, hidden),
        ("distilgpt2 hidden states", "var", -1, hidden),
        ("distilgpt2 logits", "log_softmax", -1, logits),
        ("resnet-50 logits", "log_softmax", -1, classes),
        ("resnet-50 NCHW", "batch_norm_stats", 1, nchw),
        ("resnet-50 NHWC", "batch_norm_stats", -1, nhwc),
        ("resnet-50 NCHW", "affine_channel", 1, nchw, norm.weight, norm.bias),
        ("resnet-50 NHWC", "affine_channel", -1, nhwc, norm.weight, norm.bias),
    ):
        case = Case(op, tuple(tensors[0].shape), axis)
        wide = [each.double() for each in tensors]
        if op == "batch_norm_stats":
            exact = wide[0].var(case.other_axes, correction=0) * (
                wide[0].numel() // case.shape[axis]
            )
        else:
            exact = torch_formula(case)(*wide)
        calls = [partial(make(case), *tensors) for make in (our_function, torch_formula)]
        floor = 1 if op in ("log_softmax", "affine_channel") else 1e-300
        errors = [f"{largest_error(call(), exact, floor):.0e}" for call in calls]
        ours, theirs = (min(seconds_per_call(call, 0.1) for _ in range(3)) * 1e6 for call in calls)
        rows.append(
            (
                op,
                f"{source} {'x'.join(map(str, case.shape))}",
                f"{ours:,.0f}",
                f"{theirs:,.0f}",
                f"{theirs / ours:.1f}x",
                *errors,
            )
        )
    print(
        table(
            (
                "Kernel",
                "Data",
                "Ours (us)",
                "PyTorch (us)",
                "Speed-up",
                "Our error",
                "PyTorch's error",
            ),
            rows,
        )
    )


if __name__ == "__main__":
    main()
