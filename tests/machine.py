"""Makes the planner believe in another machine. Only this part of the properties looks inside."""

import copy
import sys
from contextlib import contextmanager

import numpy as np
import pytest

from tvm_reduce.calls.prepared import Prepared
from tvm_reduce.runtime import settings

MARKER = 0x5A
"""As every byte of an element, it gives a large finite number in any dtype."""
LIMITS = (
    "PART_BYTES",
    "SMALLEST_PART_BYTES",
    "PIECE_BYTES",
    "SECOND_PASS_BYTES",
    "MOST_STRIPED_BYTES",
    "CACHE_BYTES",
    "SPARE_BYTES",
    "FLOAT64_BLOCKS",
    "MOST_OUTPUTS",
    "MOST_LOSSES",
    "_MOST_CHANNELS",
)


def _marking(allocate):
    def marked(*arguments, **options):
        array = allocate(*arguments, **options)
        if not isinstance(array, np.ndarray):
            array.untyped_storage().fill_(MARKER)
        elif not array.dtype.hasobject:
            array[...] = np.frombuffer(bytes([MARKER]) * array.itemsize, array.dtype)[0]
        return array

    return marked


def _holders(name):
    """Every module of the library that defines or imports this constant."""
    own = [module for key, module in list(sys.modules.items()) if key.startswith("tvm_reduce.")]
    holders = [module for module in own if name in vars(module)]
    assert holders, f"the library no longer has {name}"
    return holders


@contextmanager
def pretending(cores, shrink):
    """Plan for `cores` cores, with size limits divided by `shrink`, which is at most 1024.

    Results and scratch space start filled with the marker, so that an unwritten element shows.
    """
    real, prepare = settings.current(), Prepared.__init__
    pretended = copy.copy(real)
    pretended.thread_work = max(1, real.thread_work // shrink)

    def prepare_marked(self, *arguments, **options):
        prepare(self, *arguments, **options)
        self.allocators = [_marking(each) for each in self.allocators]

    with pytest.MonkeyPatch.context() as patch:
        for module in _holders("CORES"):
            patch.setattr(module, "CORES", cores)
        for name in LIMITS:
            for module in _holders(name):
                patch.setattr(module, name, max(2, getattr(module, name) // shrink))
        patch.setattr(Prepared, "__init__", prepare_marked)
        patch.setattr(np, "empty", _marking(np.empty))
        settings.use(pretended)  # Plans are kept per settings, so none outlives this block.
        try:
            yield
        finally:
            settings.use(real)
