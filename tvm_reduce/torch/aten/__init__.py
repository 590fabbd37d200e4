"""Our kernels under PyTorch's own CPU operators. Importing a family declares its replacements."""

from . import layers, reductions, softmax  # noqa: F401
from .switch import disable, enable

__all__ = ["disable", "enable"]
