"""Read a module's forward method, without running it, as one expression of `self` and `x`.

Locals and helper methods are written out, and synonyms get one spelling. So two methods with the
same formula compute the same. Code that could do anything beside computing its result has none.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

_LONGEST = 10_000
_LIBRARIES = {"torch": torch, "torch.nn": torch.nn, "torch.nn.functional": torch.nn.functional}
_METHODS = {"float", "mean", "permute", "pow", "reshape", "rsqrt", "square", "to", "type_as"}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Eq: "==", ast.In: "in"}
_SYNONYMS = {
    ("to", "torch.float32"): "float()",
    ("to", "torch.float"): "float()",
    ("pow", "2"): "square()",
    ("pow", "-0.5"): "rsqrt()",
    ("mean", "dim=-1", "keepdim=True"): "mean(-1, keepdim=True)",
}


class _Unreadable(Exception):
    """The code does something that a formula cannot show."""


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes_in(each)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[dict[tuple[str, int], ast.FunctionDef], set[CodeType]]:
    """A file's functions by name and line, and all the code that it compiles to."""
    tree = ast.parse(source)
    functions = {
        (node.name, node.lineno): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    return functions, set(_codes_in(compile(tree, "", "exec", dont_inherit=True)))


def _definition(function: Any) -> ast.FunctionDef:
    if type(function) is not FunctionType:
        raise _Unreadable
    code = function.__code__
    functions, codes = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    # The file may have changed since it was imported. A decorated function is not found either.
    if code not in codes or (code.co_name, code.co_firstlineno) not in functions:
        raise _Unreadable
    return functions[code.co_name, code.co_firstlineno]


def _method(name: str, subject: str, *arguments: str) -> str:
    if name == "type_as" and len(arguments) == 1:
        return f"{subject}.to({arguments[0]}.dtype)"
    call = _SYNONYMS.get((name, *arguments)) or f"{name}({', '.join(arguments)})"
    return f"{subject}.{call}"


class _Reader:
    """Reads one function. `names` holds the formulas of its locals."""

    def __init__(
        self, names: dict[str, str], module: Any = None, owner: Any = None, function: Any = None
    ) -> None:
        self.names, self.module, self.owner, self.function = names, module, owner, function

    def statements(self, body: Sequence[ast.stmt]) -> str:
        match body:
            case [ast.Return(ast.expr() as value), *_]:
                return self.value(value)
            case [ast.Expr(ast.Constant()), *rest]:
                return self.statements(rest)
            case [ast.Assign([ast.Name(name)], value), *rest]:
                return self._with({name: self.value(value)}).statements(rest)
            case [ast.If(test, then, otherwise), *rest]:
                first, second = (self.statements([*each, *rest]) for each in (then, otherwise))
                return f"({first} if {self.value(test)} else {second})"
        raise _Unreadable

    def _with(self, names: dict[str, str]) -> _Reader:
        if any(len(each) > _LONGEST for each in names.values()):
            raise _Unreadable
        return _Reader(self.names | names, self.module, self.owner, self.function)

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
                return ast.unparse(node)
            case ast.Name(name):
                return self.names[name] if name in self.names else self._library(name)
            case ast.Attribute(subject, name):
                return f"{self.value(subject)}.{name}"
            case ast.List(items) | ast.Tuple(items):
                return f"[{', '.join(map(self.value, items))}]"
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                if type(sign) not in _OPERATORS:
                    raise _Unreadable
                sides = [self.value(left), self.value(right)]
                if isinstance(sign, ast.Add | ast.Mult):
                    sides = sorted("1.0" if each == "1" else each for each in sides)
                return f"({sides[0]} {_OPERATORS[type(sign)]} {sides[1]})"
            case ast.IfExp(test, then, otherwise):
                return f"({self.value(then)} if {self.value(test)} else {self.value(otherwise)})"
            case ast.Call(ast.Attribute(subject, name), positional, named):
                arguments = [self.value(each) for each in positional]
                arguments += sorted(f"{each.arg}={self.value(each.value)}" for each in named)
                if any(each.arg not in ("dim", "keepdim") for each in named):
                    raise _Unreadable
                return self._call(subject, name, arguments, bool(named))
        raise _Unreadable

    def _library(self, name: str) -> str:
        if self.function is None:  # A known formula, which names only torch.
            return name
        if name not in self.function.__code__.co_freevars:
            for own, library in _LIBRARIES.items():
                if self.function.__globals__.get(name) is library:
                    return own
        raise _Unreadable

    def _call(self, subject: ast.expr, name: str, arguments: list[str], has_named: bool) -> str:
        is_super = ast.unparse(subject) == "super()"
        on = "self" if is_super else self.value(subject)
        if on == "self" and not has_named:
            return _read(self.module, name, arguments, self.owner if is_super else None)
        if (on, name) == ("torch.nn.functional", "layer_norm"):
            return f"{on}.{name}({', '.join(arguments)})"
        if name not in _METHODS or on == "self" or (on == "torch" and not arguments):
            raise _Unreadable
        return _method(name, *arguments) if on == "torch" else _method(name, on, *arguments)


def _read(module: Any, name: str, arguments: Sequence[str], after: type | None = None) -> str:
    classes = type(module).__mro__
    classes = classes[classes.index(after) + 1 :] if after else classes
    owner = next((each for each in classes if name in vars(each)), None)
    if owner is None or name in vars(module):
        raise _Unreadable
    function = vars(owner)[name]
    body, code = _definition(function).body, function.__code__
    names = code.co_varnames[: code.co_argcount]
    if len(names) != len(arguments) + 1 or len(inspect.signature(function).parameters) > len(names):
        raise _Unreadable
    return _Reader(dict(zip(names, ["self", *arguments])), module, owner, function).statements(body)


def formula_of(module: torch.nn.Module) -> str | None:
    try:
        return _read(module, "forward", ["x"])
    except _Unreadable, SyntaxError, RecursionError:
        return None


@functools.cache
def normalized(formula: str) -> str:
    """A formula as `formula_of` would spell it."""
    return _Reader({}).value(ast.parse(formula, mode="eval").body)
