"""The arrays of a drawn case, in memory that can be checked for stray writes."""

import numpy as np
from exact import class_axis, used
from expectation import FLOATS, without_masks
from table import TABLE
from values import selection, spoil, values, weights_of
from views import View, overlapping


class Arguments:
    def __init__(self, case):
        self.case, self.spaces = case, []
        self.rng = np.random.default_rng([case.seed, 1])
        wide = (case.out.dtype if case.out else case.options.get("dtype")) == "float64"
        self.x = self.placed(
            case.x.view, values(self.rng, case.name, case.shape, case.x.dtype, case.data, wide)
        )
        usual = TABLE[case.name].usual_operands(self.x, case.axis)
        self.operands = {
            name: stored
            and self.placed(stored.view, self._operand(name, usual[name], stored.dtype))
            for name, stored in case.operands.items()
        }
        if case.keywords:
            self._add_keywords(np.random.default_rng([case.seed, 3]))

    def _add_keywords(self, rng):
        arrays = {"x": self.x}
        for name, (shape, dtype, view, kind) in self.case.keywords.items():
            contents = (
                selection(rng, shape) if kind == "mask" else weights_of(rng, shape, dtype, kind)
            )
            arrays[name] = self.placed(view, contents)
        for name in [name for name in arrays if f"mask of {name}" in arrays]:
            arrays[name] = np.ma.array(arrays[name], mask=arrays.pop(f"mask of {name}"))
        self.x = arrays.pop("x")
        self.operands |= arrays
        x, plain = without_masks(self.x, arrays)
        if rng.random() < 0.7:
            spoil(rng, x, used(**plain))
        if "weights" in plain and rng.random() < 0.5:
            spoil(rng, plain["weights"], plain.get("where", True))

    def placed(self, view, contents):
        array, space = view.place(np.asarray(contents))
        self.spaces.append(space)
        return array

    def _operand(self, name, usual, dtype):
        if name == "target":
            return self._targets(usual.shape, dtype)
        if dtype in FLOATS:
            return usual.astype(dtype)
        return np.ceil(usual if dtype.startswith("int") else np.abs(usual)).astype(dtype)

    def _targets(self, shape, dtype):
        """Many are the first or last class, where a part begins or ends."""
        rng, limits, ignored = self.rng, np.iinfo(dtype), self.case.options["ignore_index"]
        last = min(self.case.shape[class_axis(self.x, self.case.axis)] - 1, limits.max)
        ends, anywhere = rng.choice([0, last], shape), rng.integers(0, last + 1, shape)
        targets = np.where(rng.random(shape) < 0.4, ends, anywhere)
        if limits.min <= ignored <= limits.max:
            share = rng.choice([0, 0.3, 1], p=[0.3, 0.65, 0.05])
            targets = np.where(rng.random(shape) < share, ignored, targets)
        return targets.astype(dtype)

    def out(self, shape):
        if self.case.out is None:
            return None
        dtype, view = self.case.out
        if view == "in place":
            return self.x
        if view == "overlapping":
            shared = overlapping(self.rng, self.x, self.spaces[0], shape, dtype)
            if shared is not None:
                return shared
            view = View()
        array, space = view.empty(shape, dtype)
        self.spaces.append(space)
        return array

    def remember(self, out=None):
        """Note every byte, before a call that may write `out` and running statistics."""
        updated = ("running_mean", "running_var") * (self.case.name == "batch_norm training")
        written = [out, *(self.operands[name] for name in updated)]
        self._written = [(each, each.copy()) for each in written if each is not None]
        self._bytes = [space.copy() for space in self.spaces]

    def restore(self):
        """Undo the writes that were allowed, and fail if there were others."""
        for array, before in self._written:
            array[...] = before
        for space, before in zip(self.spaces, self._bytes):
            assert np.array_equal(space, before), "an input, or a gap in an output, was written"
