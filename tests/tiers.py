"""Which tests run without `--full`. Building kernels takes most of the time, so they share some."""

from collections import Counter

CORE = {
    *("sum", "nanmean", "max", "argmax", "var", "norm 2", "logsumexp", "softmax", "log_softmax"),
    *("cross_entropy", "layer_norm", "batch_norm training", "affine_channel"),
}
"""Entries of the table that together have every kind of pass."""


def usual(items):
    """The markers are described in pyproject.toml."""
    turns = Counter()
    for item in items:
        if item.get_closest_marker("core") and item.callspec.params["name"] not in CORE:
            continue
        sampled, turn = item.get_closest_marker("sampled"), turns[item.function]
        turns[item.function] += 1
        if not (item.get_closest_marker("full") or (sampled and turn % sampled.args[0])):
            yield item
