"""A pytest plugin that runs NumPy's and SciPy's installed tests against this library.

Only a test module's own references are redirected, as it is loaded. NumPy itself stays whole, so
what its assertions call is not mistaken for a call of ours, and array methods are reached too.
"""

import ast
import json
import math
import re
import traceback
import types
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy_adapters import CASE, NAMES, SUITES, adapter_for

NEVER_CALLED = "Tests only a function that we do not have"
SKIPPED = "Skipped by the suite itself"
WARNING = "Expects a `RuntimeWarning`"
DIFFERENCES = {
    "Expects NumPy's wording of an error": r'" does not match "|Regex pattern did not match',
    "Expects a subclass of `ndarray` back": r"isinstance\(res, MyNDArray\)|is MyArr|res\.info",
}
"""Each with what shows it in the failing line or its error."""


def reason_for(error):
    """Why this error is a difference on purpose; None if it is a failure."""
    if hasattr(error, "left_out"):
        return error.left_out
    frames = traceback.extract_tb(error.__traceback__)
    lines = [each.line for each in frames if Path(each.filename).name.startswith("test_")]
    if not lines:
        return None
    text = f"{lines[-1]}\n{error}"
    if isinstance(error, AssertionError | IndexError) and re.search(r"len\(w\)|w\[0\]", text):
        return WARNING
    pair = re.search(r"ACTUAL: np.float64\((.*)\)\s+DESIRED: np.float64\((.*)\)", text)
    if pair and math.isclose(*map(float, pair.groups()), rel_tol=np.finfo(float).eps):
        return "Expects the last bit that NumPy's order of operations gives"
    return next((reason for reason, sign in DIFFERENCES.items() if re.search(sign, text)), None)


@contextmanager
def going_on():
    """Note a difference on purpose, so that the rest of the case is still checked."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        if not (reason := reason_for(error)):
            raise
        CASE.reasons.append(reason)


@contextmanager
def without_warning(*_, **__):
    with warnings.catch_warnings(record=True, action="always") as given:
        yield given
    if not given:
        CASE.reasons.append(WARNING)


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


class Redirect(ast.NodeTransformer):
    """`np.sum` becomes `_ours(np.sum)`. Assertions and turns of a loop run in `_going_on()`."""

    def _wrapped(self, node, is_wanted):
        self.generic_visit(node)
        return ast.Call(ast.Name("_ours", ast.Load()), [node], []) if is_wanted else node

    def _guarded(self, statements):
        guard = ast.Call(ast.Name("_going_on", ast.Load()), [], [])
        return ast.copy_location(ast.With([ast.withitem(guard)], statements), statements[0])

    def visit_ClassDef(self, node):
        """Not its decorators: SciPy's look the original function up."""
        node.body = [self.visit(each) for each in node.body]
        return node

    def visit_Name(self, node):
        return self._wrapped(node, node.id in NAMES and isinstance(node.ctx, ast.Load))

    def visit_Attribute(self, node):
        is_wanted = node.attr in NAMES or node.attr == "warns"
        return self._wrapped(node, is_wanted and isinstance(node.ctx, ast.Load))

    def visit_Call(self, node):
        return self._wrapped(node, _name(node.func) in ("getattr", "__getattribute__"))

    def visit_Expr(self, node):
        self.generic_visit(node)
        is_assertion = isinstance(node.value, ast.Call) and "assert" in _name(node.value.func)
        return self._guarded([node]) if is_assertion else node

    def visit_With(self, node):
        self.generic_visit(node)
        return self._guarded([node]) if "raises" in ast.unparse(node.items[0]) else node

    def visit_For(self, node):
        self.generic_visit(node)
        node.body = [self._guarded(node.body)]
        return node


def _suite(config):
    return SUITES[config.getoption("suite")]


class RedirectedModule(pytest.Module):
    def _getobj(self):
        suite = _suite(self.config)
        module = types.ModuleType(self.path.stem)
        module.__file__ = str(self.path)
        module._ours = lambda f: without_warning if f is pytest.warns else adapter_for(f, suite)
        module._going_on = going_on
        tree = ast.fix_missing_locations(Redirect().visit(ast.parse(self.path.read_text())))
        exec(compile(tree, self.path, "exec"), vars(module))
        return module


def pytest_addoption(parser):
    parser.addoption("--suite", choices=list(SUITES))
    parser.addoption("--outcomes", type=Path, help="Write each case's outcome here, as JSON.")


def pytest_pycollect_makemodule(module_path, parent):
    return RedirectedModule.from_parent(parent, path=module_path)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name):
    wanted = _suite(collector.config).tests_by_path[collector.path]
    if name.startswith("test") and not re.search(wanted, f"{collector.name}::{name}"):
        return []
    return None


@pytest.fixture
def xp():
    """SciPy's tests take the array library, and its devices, as fixtures."""
    return np


@pytest.fixture
def devices():
    return ["cpu"]


_outcomes = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    CASE.calls, CASE.reasons = 0, []
    np.random.seed(0)
    with going_on():
        yield
    _outcomes[item.nodeid] = next(iter(CASE.reasons), "Passed" if CASE.calls else NEVER_CALLED)


def pytest_runtest_logreport(report):
    if report.skipped:
        _outcomes[report.nodeid] = SKIPPED


def pytest_sessionfinish(session):
    session.config.getoption("outcomes").write_text(json.dumps(_outcomes, indent=1))
