"""What must hold for every drawn case. `scripts/fuzz --seed N --minutes 0` runs one again."""

from functools import partial

import numpy as np
from arguments import Arguments
from cases import QUICK_SEEDS, draw
from expectation import Expectation
from gradients import Gradients
from machine import pretending
from table import TABLE
from variants import with_keywords
from views import as_array, as_tensor

import tvm_reduce as tr


class Results:
    """A forward call, and what it should give."""

    def __init__(self, case, arguments):
        self.case, self.arguments = case, arguments
        options = case.options | ({"dtype": case.out.dtype} if case.out else {})
        self.expectation = Expectation(
            case.name, TABLE[case.name], arguments.x, case.axis, **arguments.operands, **options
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
        call = partial(TABLE[case.name].results, x, case.axis, **arrays, **case.options)
        if self.expectation.is_refused:
            return self.expectation.refusal(call)
        results = call()
        if self.out is None:
            assert isinstance(results[0], type(x) if case.tensors else np.ndarray | np.generic)
        else:
            assert results[0] is arrays["out"]
        return results


def _copy(result):
    return result if result is np.ma.masked else np.array(result, subok=True)


def _computed_with(threads, call, arguments):
    before = tr.get_num_threads()
    tr.set_num_threads(threads)
    try:
        results = [each if each is None else _copy(as_array(each)) for each in call.compute()]
    finally:
        tr.set_num_threads(before)
    arguments.restore()
    return results


def _bits(results):
    return [np.asarray(each).tobytes() for each in results if each is not None]


@np.errstate(over="ignore")  # A narrower `out` may overflow, as the exact result then does.
def _tuned_by(seed):
    """A third of the seeds draw the planner's decisions. Past the quick ones, some draw all."""
    if seed % 3:
        return None
    return seed if seed >= QUICK_SEEDS else 2 * seed


def check_case(case):
    """Right results, the same bits at 1 and 3 threads, and no stray read or write."""
    arguments = Arguments(case)
    call = (Gradients if case.gradient else Results)(case, arguments)
    arguments.remember(call.out)
    with pretending(case.cores, case.shrink, _tuned_by(case.seed)):
        alone = _computed_with(1, call, arguments)
        shared = _computed_with(3, call, arguments)
    call.judge(alone)
    assert _bits(alone) == _bits(shared), "the bits differ between 1 and 3 threads"


def describe(case):
    return f"{case}\nTo repeat it: scripts/fuzz --seed {case.seed} --minutes 0"


def case_of(seed):
    return with_keywords(draw(seed))


def check_seed(seed):
    case = case_of(seed)
    try:
        check_case(case)
    except Exception as error:
        error.add_note(describe(case))
        raise
