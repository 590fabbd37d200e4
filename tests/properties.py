"""What must hold for every drawn case. `scripts/fuzz --seed N --minutes 0` runs one again."""

import numpy as np
from arguments import Arguments
from cases import draw
from expectation import Expectation
from gradients import Gradients
from machine import pretending
from table import TABLE
from views import as_array, as_tensor

import tvm_reduce as tr


class Results:
    """A forward call, and what it should give."""

    def __init__(self, case, arguments):
        self.case, self.arguments = case, arguments
        out_dtype = case.out and case.out.dtype
        self.expectation = Expectation(
            case.name,
            TABLE[case.name],
            arguments.x,
            case.axis,
            out_dtype,
            **arguments.operands,
            **case.options,
        )
        self.out = arguments.out(self.expectation.shape)
        self.judge = self.expectation.judge

    def compute(self):
        case = self.case
        arrays = {"x": self.arguments.x, **self.arguments.operands}
        if self.out is not None:
            arrays["out"] = self.out
        if case.tensors:
            arrays = {
                key: each if each is None else as_tensor(each) for key, each in arrays.items()
            }
        x = arrays.pop("x")
        results = TABLE[case.name].results(x, case.axis, **arrays, **case.options)
        if self.out is None:
            assert isinstance(results[0], type(x) if case.tensors else np.ndarray | np.generic)
        else:
            assert results[0] is arrays["out"]
        return results


def _computed_with(threads, call, arguments):
    before = tr.get_num_threads()
    tr.set_num_threads(threads)
    try:
        results = [None if each is None else np.array(as_array(each)) for each in call.compute()]
    finally:
        tr.set_num_threads(before)
    arguments.restore()
    return results


def _bits(results):
    return [each.tobytes() for each in results if each is not None]


def check_case(case):
    """Right results, the same bits at 1 and 3 threads, and no stray read or write."""
    arguments = Arguments(case)
    call = (Gradients if case.gradient else Results)(case, arguments)
    arguments.remember(call.out)
    with pretending(case.cores, case.shrink):
        alone = _computed_with(1, call, arguments)
        shared = _computed_with(3, call, arguments)
    call.judge(alone)
    assert _bits(alone) == _bits(shared), "the bits differ between 1 and 3 threads"


def describe(case):
    return f"{case}\nTo repeat it: scripts/fuzz --seed {case.seed} --minutes 0"


def check_seed(seed):
    case = draw(seed)
    try:
        # A narrower `out` may overflow, as the exact result then does.
        with np.errstate(over="ignore"):
            check_case(case)
    except Exception as error:
        error.add_note(describe(case))
        raise
