"""The ops, a file per family. Importing a family declares its ops."""

from . import (
    extremes,
    layers,
    losses,
    moments,
    norms,
    products,
    running,
    softmax,
    stock_layers,
    sums,
)

__all__ = [
    "extremes",
    "layers",
    "losses",
    "moments",
    "norms",
    "products",
    "running",
    "softmax",
    "stock_layers",
    "sums",
]
