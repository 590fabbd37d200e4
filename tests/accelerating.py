"""What the tests of `accelerate` share."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tvm_reduce.runtime.dispatch import observed
from tvm_reduce.torch import accelerate, fallback


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    """Tests use small tensors, which would go to the stock code."""
    torch.manual_seed(0)
    for kind, sizes in fallback.FEWEST.items():
        own = tuple(each if each == fallback.NEVER else 1 for each in sizes)
        monkeypatch.setitem(fallback.FEWEST, kind, own)


@contextmanager
def kernels(run=True):
    """Assert that the block runs our kernels, or that it runs none. Gives their calls."""
    sites = []
    with observed(sites.append):
        yield sites
    assert bool(sites) == run


def pair(module, dtype=torch.float64):
    """A copy with random parameters and statistics, and the same accelerated."""
    stock = copy.deepcopy(module).to(dtype)
    for each in stock.state_dict().values():
        if each.is_floating_point():
            nn.init.uniform_(each, 0.5, 1.5)
    return stock, accelerate(copy.deepcopy(stock))


def outcome(function, *arguments, **named):
    """The result, or the error's type and message."""
    try:
        return function(*arguments, **named)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def assert_same(ours, stock, **tolerances):
    if isinstance(stock, str) or isinstance(ours, str):
        assert isinstance(ours, str) and ours == stock, (ours, stock)
    else:
        torch.testing.assert_close(ours, stock, **tolerances)
