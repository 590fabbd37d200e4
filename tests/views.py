"""Lays arrays out in memory in any way, between two unreadable pages."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import byte_bounds

MARKER = 0x5A
"""As every byte of an element, it gives a large finite number in any dtype."""
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def fenced_space(size):
    """At least `size` marked bytes, with an unreadable page on either side."""
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, inside + 2 * page, mmap.MAP_PRIVATE), "uint8")
    for fence in (0, page + inside):
        assert not _mprotect(whole.ctypes.data + fence, page, 0)
    space = whole[page : page + inside]
    space[:] = MARKER
    return space


@dataclass(frozen=True)
class View:
    """A layout. The defaults give C order, touching the unreadable page before it."""

    order: tuple[int, ...] = ()  # outermost axis first
    steps: tuple[int, ...] = ()  # per axis; negative is reversed, and 0 is broadcast
    padding: int = 0  # unused elements after each innermost run
    other_fields: int = 0  # bytes of a record that lie between elements
    misaligned: int = 0  # bytes
    swapped: bool = False
    at_end: bool = False

    def __repr__(self):
        unusual = (f"{name}={value}" for name, value in vars(self).items() if value)
        return f"View({', '.join(unusual)})"

    def strides(self, shape, itemsize):
        strides, unit, padding = [0] * len(shape), itemsize + self.other_fields, self.padding
        for axis in reversed(self.order or range(len(shape))):
            if step := self.steps[axis] if self.steps else 1:
                strides[axis] = unit * step
                unit, padding = unit * (abs(step) * shape[axis] + padding), 0
        return strides

    def empty(self, shape, dtype):
        """A marked array, and all the readable bytes around it."""
        dtype = np.dtype(dtype).newbyteorder() if self.swapped else np.dtype(dtype)
        strides = self.strides(shape, dtype.itemsize)
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
        span = sum(map(abs, reaches)) + dtype.itemsize
        space = fenced_space(span + self.misaligned)
        lowest = len(space) - span - self.misaligned if self.at_end else self.misaligned
        first = lowest - sum(reach for reach in reaches if reach < 0)
        return np.ndarray(shape, dtype, space, first, strides), space

    def place(self, values):
        """`empty`, filled. A broadcast axis repeats its first slice."""
        array, space = self.empty(values.shape, values.dtype)
        stored = (*(slice(None if stride else 1) for stride in array.strides), ...)
        array[stored] = values[stored]
        return array, space


def fenced(x, at_end):
    """A copy of x that touches an unreadable page."""
    return View(at_end=bool(at_end)).place(x)[0]


def random_view(rng, ndim, dtype, for_tensor=False, written=False):
    """About half are read in place. A tensor has whole, aligned elements and no negative stride."""
    itemsize = np.dtype(dtype).itemsize
    steps, view = [1] * ndim, {"at_end": bool(rng.integers(2))}
    if rng.random() < 0.4:
        view["order"] = tuple(rng.permutation(ndim).tolist())
    features = ["padded", "stepped", "stepped"] + ["broadcast"] * (not written)
    if not for_tensor:
        features += ["reversed", "swapped", "misaligned", "record"]
    for feature in rng.choice(features, rng.choice(3, p=[0.45, 0.4, 0.15]), replace=False):
        if feature == "padded":
            view["padding"] = int(rng.choice([1, 3, 16]))
        elif feature == "swapped":
            view["swapped"] = itemsize > 1 and dtype != "bfloat16"
        elif feature == "misaligned":
            view["misaligned"] = int(rng.choice([1, 3, itemsize]))
        elif feature == "record":
            view["other_fields"] = int(rng.choice([1, itemsize]))
        elif ndim:
            choices = {"stepped": [2, 3, 4, 5, 9], "reversed": [-1, -1, -2], "broadcast": [0]}
            steps[rng.integers(ndim)] = int(rng.choice(choices[feature]))
    return View(steps=tuple(steps) if set(steps) - {1} else (), **view)


def overlapping(rng, x, space, shape, dtype):
    """An array that shares bytes with x, which lies in `space`. None if there is no room."""
    dtype, start = np.dtype(dtype), space.ctypes.data
    low, high = (end - start for end in byte_bounds(x))
    if (shape, dtype) == (x.shape, x.dtype) and all(x.strides) and rng.random() < 0.7:
        shift = x.itemsize * int(rng.choice([1, 3, 17]))
        shift = shift if high + shift <= len(space) else -shift
        if low + shift < 0 or rng.random() < 0.3:
            return x.swapaxes(0, -1) if x.shape[0] == x.shape[-1] else x[::-1]
        return np.ndarray(shape, dtype, space, x.ctypes.data - start + shift, x.strides)
    size = dtype.itemsize * int(np.prod(shape))
    first = min(int(rng.integers(low, high)), len(space) - size) // dtype.itemsize * dtype.itemsize
    return np.ndarray(shape, dtype, space, first) if first >= 0 else None


def as_tensor(array):
    """A tensor on the same memory, or the array itself if no tensor can have its layout."""
    import torch  # Slow, and most users of this module have no tensors.

    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return array
    if not (array.dtype.isnative and array.flags.aligned):
        return array
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(result):
    if result is None or isinstance(result, np.ndarray | np.generic):
        return result
    if str(result.dtype) == "torch.bfloat16":
        return result.detach().float().numpy().astype("bfloat16")
    return result.detach().numpy()
