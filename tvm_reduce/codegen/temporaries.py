"""Replace the variables that hold array values, before code generation sees them.

TVM's LLVM backend feeds every variable's definition to its analyser, which expands shared
steps into trees and fails on vectors of bool. A store and a load cost nothing once LLVM has
put them in a register.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .expressions import EFFECT, STEP, Expr, index
from .nest import CONTROL, Stmt, allocate, sequence
from .stages import span


def without_variables(body: Stmt) -> Stmt:
    known: dict[Expr, Expr] = {}
    before: list[Stmt] = []

    def define(variable: Expr, value: Expr) -> None:
        if variable.name == STEP:
            known[variable] = value
        elif variable.name == EFFECT:
            before.append(tirx.Evaluate(value))
        else:
            dtype, _, lanes = str(value.ty.dtype).partition("x")
            buffer = tirx.decl_buffer((index(int(lanes or 1)),), dtype, "t", layout=None)
            whole = span(0, int(lanes or 1))
            before.extend([allocate(buffer), tirx.BufferStore(buffer, value, [whole])])
            known[variable] = buffer[whole]

    def rewrite(node: Any) -> Any:
        def on_chain(expression: Expr) -> Expr:
            while isinstance(expression, tirx.Let):
                define(expression.var, rewrite(expression.value))
                expression = expression.body
            return rewrite(expression)

        replace = (tvm.ir.Var, lambda variable: known.get(variable, variable))
        return tvm_ffi.structural_map(node, [(tirx.Let, on_chain), replace], order="pre")

    def on_statement(statement: Stmt) -> Stmt:
        if not isinstance(statement, tirx.Bind):
            before.append(rewrite(statement))
        elif statement.var.name.startswith(CONTROL):
            return statement
        else:
            define(statement.var, rewrite(statement.value))
        statements = before.copy()
        before.clear()
        return sequence(statements)

    # `split` leaves floor divisions of extents, which the backend does not know.
    plain_division = (tirx.FloorDiv, lambda division: tirx.Div(division.a, division.b))
    statements = ((tirx.Bind, tirx.BufferStore, tirx.Evaluate), on_statement)
    return tvm_ffi.structural_map(body, [statements, plain_division])
