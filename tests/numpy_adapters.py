"""Which of NumPy's and SciPy's tests run here, and our functions under their argument names."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import scipy.special

import tvm_reduce as tr

PLAIN = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin")
NAN_SKIPPING = tuple(f"nan{name}" for name in PLAIN if name != "prod")
SPECIAL = ("logsumexp", "softmax", "log_softmax")
ALIASES = {"amax": "max", "amin": "min", "product": "prod", "norm": "vector_norm"}
UFUNCS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
NAMES = {*PLAIN, *NAN_SKIPPING, *SPECIAL, *ALIASES, "vector_norm", "reduce"}
RENAMED = {"b": "weights"}
MISSING_KEYWORDS = {
    "initial": "`initial` on a sum or product",
    "mean": "`mean` on a variance",
    "return_sign": "`return_sign`",
}
CASE = SimpleNamespace(calls=0, reasons=[])
"""What the running case has done."""


def _left_out(error, reason):
    error.left_out = reason
    return error


def _refusal(name, x, options):
    """Why a TypeError from this call would be on purpose."""
    if unknown := set(options) - set(inspect.signature(getattr(tr, name)).parameters):
        return MISSING_KEYWORDS.get(min(unknown))
    arrays = (x, options.get("weights"), options.get("out"))
    dtypes = [np.asarray(each).dtype for each in arrays if each is not None]
    dtypes.append(np.dtype(options.get("dtype")))
    if any(each.kind == "c" for each in dtypes):
        return "Complex numbers"
    if any(each.char == "g" for each in dtypes):
        return "`longdouble`"
    if any(each.kind in "OUSTVmM" for each in dtypes):
        return "Objects, strings, dates or durations"
    if np.ma.isMaskedArray(x) and type(options.get("out")) is np.ndarray:
        return "A plain `out` for a masked result"
    if "arg" in name and getattr(options.get("out"), "dtype", np.int64) != np.int64:
        return "An `out` for indices that is not int64"
    return None


def _other_result(options):
    """Why this call, which we take, gives something else on purpose."""
    if np.any(np.less(options.get("weights", 0), 0)):
        return "Negative weights, which make `logsumexp` NaN"
    if "ddof" in options and options.get("correction") == 0:
        return "Expects an error for `ddof` beside `correction=0`, our default"
    return None


def _call(name, x, options):
    CASE.calls += 1
    try:
        result = getattr(tr, name)(x, **options)
    except TypeError as error:
        if reason := _refusal(name, x, options):
            _left_out(error, reason)
        raise
    except ValueError as error:
        if np.broadcast(x, options.get("weights")).shape != np.shape(x):
            _left_out(error, "Weights that `x` would have to be broadcast to")
        raise
    if reason := _other_result(options):
        raise _left_out(NotImplementedError(), reason)
    return result


@cache
def _adapter(name, original, **defaults):
    """Our function `name`, called as `original` is."""
    signature = inspect.signature(original)

    def adapter(*args, **kwargs):
        (_, x), *given = signature.bind(*args, **kwargs).arguments.items()
        options = {RENAMED.get(key, key): value for key, value in given if value is not np._NoValue}
        return _call(name, x, defaults | options)

    adapter.__name__ = original.__name__
    return adapter


def _norm(x, ord=None, axis=None, keepdims=False):
    axes = np.ndim(x) if axis is None else np.size(axis)
    if axes > 1 and ord is not None:
        raise _left_out(NotImplementedError(), "Matrix norms")
    return _call(
        "vector_norm", x, dict(ord=2 if ord is None else ord, axis=axis, keepdims=keepdims)
    )


def _one_of(function, module, names, **defaults):
    name = next((name for name in names if function is getattr(module, name)), None)
    return name and _adapter(ALIASES.get(name, name), function, **defaults)


def _method(function, kind):
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if isinstance(owner, kind) and name in PLAIN:
        return partial(_adapter(name, getattr(np, name)), owner)
    return None


def _plain(function):
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc) and owner in UFUNCS and function.__name__ == "reduce":
        return _adapter(UFUNCS[owner], np.sum, axis=0)
    return _one_of(function, np, (*PLAIN, "amax", "amin")) or _method(function, np.ndarray)


def _masked(function):
    return _one_of(function, np.ma, (*PLAIN, "product")) or _method(function, np.ma.MaskedArray)


def _norms(function):
    return _norm if function is np.linalg.norm else _one_of(function, np.linalg, ["vector_norm"])


class Suite(NamedTuple):
    adapter: Callable
    """Ours for a function under test, else None. The others give the expected values."""
    tests: dict[str, str]
    """For each file, a regular expression for `class::test`."""

    @property
    def tests_by_path(self):
        packages = {each.__name__: Path(each.__file__).parent for each in (np, scipy)}
        split = ((*file.split("/", 1), wanted) for file, wanted in self.tests.items())
        return {packages[package] / path: wanted for package, path, wanted in split}


SUITES = {
    "reductions": Suite(
        _plain,
        {
            "numpy/_core/tests/test_multiarray.py": (
                "TestArgm|TestMinMax|TestStats|::test_(sum|prod|argm.._with_out)$"
            ),
            "numpy/_core/tests/test_numeric.py": (
                "TestStdVar|TestNonarrayArgs::test_(sum|prod|mean|var|std)"
            ),
            "numpy/_core/tests/test_ufunc.py": (
                "::test_(sum|(scalar|initial|identityless)_reduction$|reduction_(with_)?where"
                "|reduce_(zero_axis|arguments|noncontig|wrong|output)|reducelike_(out_|byteorder))"
            ),
            "numpy/_core/tests/test_umath.py": "TestMinMax|Test(Maximum|Minimum)::test_reduce",
            "numpy/lib/tests/test_function_base.py": "Test(Amax|Amin|Prod)::",
        },
    ),
    "nan": Suite(
        partial(_one_of, module=np, names=NAN_SKIPPING),
        {"numpy/lib/tests/test_nanfunctions.py": "_(MinMax|Argmin|Number|SumProd|MeanVarStd)"},
    ),
    "masked": Suite(
        _masked,
        {
            "numpy/ma/tests/test_core.py": (
                "::test_(minmax|addsumprod|argmax|varmean|varstd|axis_methods|(sum|prod)_object)"
                "|TestUfuncs::test_reduce|TestOptionalArgs::test_ndarrayfuncs"
            ),
            "numpy/ma/tests/test_old_ma.py": "::test_(testAddSumProd|reduce|minmax|varstd)",
        },
    ),
    "norms": Suite(
        _norms,
        {
            "numpy/linalg/tests/test_linalg.py": (
                "TestNorm.*::test_(empty|vector|axis|keepdims|.*_norm$|intmin|complex_high_ord)"
                "|::test_vector_norm"
            )
        },
    ),
    "SciPy": Suite(
        partial(_one_of, module=scipy.special, names=SPECIAL, axis=None),
        {"scipy/special/tests/test_logsumexp.py": "Test"},
    ),
}


def adapter_for(function, suite):
    return (callable(function) and suite.adapter(function)) or function
