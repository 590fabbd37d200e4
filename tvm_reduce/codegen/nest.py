"""The loops and branches around a kernel's stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..dtypes import ITEMSIZE
from .expressions import Expr, index

Stmt = Any
Buffer = Any
CACHE_LINE = 64
STACK_BYTES = 128 << 10
"""The most that a kernel's arrays may take, so that a call stays within its documented stack."""
CONTROL = "at_"
"""The prefix of variables that steer loops and addresses, and hold no array values."""


def sequence(statements: list[Stmt]) -> Stmt:
    return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def address_of(buffer: Buffer, offset: Expr) -> Expr:
    return tirx.reinterpret("int64", tirx.address_of(buffer[offset]))


def allocate(buffer: Buffer) -> Stmt:
    """On the stack. TVM would take a large buffer from a pool that never shrinks."""
    return tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": tirx.const(1, "int32")})


def cursor() -> Expr:
    """Where a stage starts. It is bound anew wherever the stage is placed."""
    return tirx.Var(f"{CONTROL}start", "int64")


def _as_index(number: Expr) -> Expr:
    return index(number) if isinstance(number, int) else number


class Nest:
    """Collects statements in the order in which they are added."""

    def __init__(self) -> None:
        self._open: list[list[Stmt]] = [[]]
        self._stack_start = tirx.Var(f"{CONTROL}stack", "int64")
        self._stack_used = self._most_stack = 0

    def add(self, statement: Stmt) -> None:
        self._open[-1].append(statement)

    def body(self) -> Stmt:
        return sequence(self._open[0])

    def let(self, name: str, value: Expr) -> Expr:
        """Name a number that steers loops or addresses."""
        return self.hold(CONTROL + name, _as_index(value))

    def hold(self, name: str, value: Expr) -> Expr:
        """Name a value computed from the arrays."""
        variable = tirx.Var(name, value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    @contextmanager
    def scope(self) -> Iterator[list[Stmt]]:
        """Collect the statements added inside, for the caller to place."""
        self._open.append([])
        yield self._open[-1]
        self._open.pop()

    @contextmanager
    def loop(self, name: str, extent: Expr, unrolled: bool = False) -> Iterator[Expr]:
        variable = tirx.Var(name, "int64")
        with self.scope() as body:
            yield variable
        kind = tirx.ForKind.UNROLLED if unrolled else tirx.ForKind.SERIAL
        self.add(tirx.For(variable, index(0), _as_index(extent), kind, sequence(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.scope() as body:
            yield
        self.add(tirx.IfThenElse(condition, sequence(body), None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`."""
        branch = self._open[-1].pop()
        with self.scope() as body:
            yield
        self.add(tirx.IfThenElse(branch.condition, branch.then_case, sequence(body)))

    def at_address(self, name: str, dtype: str, address: Expr) -> Buffer:
        """Memory of unknown extent, with no assumption about its alignment."""
        buffer = tirx.decl_buffer((index(2**56),), dtype, name, data_alignment=1, layout=None)
        pointer = tvm.ir.PointerType(tvm.ir.PrimType(dtype))
        self.add(tirx.DeclBuffer(buffer, data=tirx.reinterpret(pointer, address)))
        return buffer

    def moved(self, buffer: Buffer, offset: Expr) -> Buffer:
        """The same memory, from `offset` on."""
        return self.at_address(buffer.name, str(buffer.ty.dtype), address_of(buffer, offset))

    def registers(self, name: str, dtype: str, size: int) -> Buffer:
        """A small buffer that is only indexed by constants, so LLVM keeps it in registers."""
        buffer = tirx.decl_buffer((index(size),), dtype, name, layout=None)
        self.add(allocate(buffer))
        return buffer

    @contextmanager
    def stack(self) -> Iterator[None]:
        """Make room for the stack arrays that are added inside."""
        with self.scope() as body:
            yield
        if self._most_stack > STACK_BYTES:
            raise ValueError(f"the kernel needs {self._most_stack} bytes of stack arrays")
        # TVM aligns to 16 bytes at most.
        space = self.registers("stack", "uint8", self._most_stack + CACHE_LINE)
        start = address_of(space, index(CACHE_LINE - 1)) & index(-CACHE_LINE)
        self.add(tirx.Bind(self._stack_start, start))
        self.add(sequence(body))

    def stack_array(self, name: str, dtype: str, size: int) -> Buffer:
        """An array that starts a cache line."""
        array = self.at_address(name, dtype, self._stack_start + self._stack_used)
        self._stack_used += -(-size * ITEMSIZE[dtype] // CACHE_LINE) * CACHE_LINE
        self._most_stack = max(self._most_stack, self._stack_used)
        return array

    @contextmanager
    def reusing_stack(self) -> Iterator[None]:
        """The stack arrays that are added inside are not read afterwards."""
        before = self._stack_used
        yield
        self._stack_used = before


ROLLED = """define i32 @rolled() {
    call void asm "", ""() noduplicate nounwind willreturn memory(inaccessiblemem: readwrite)
    ret i32 0 }"""


def kept_rolled(body: Stmt) -> Stmt:
    """Keep LLVM from unrolling loops of unknown length, by a no-op that it may not duplicate.

    The schedules unroll where that pays. LLVM's way doubles the cost of a short row.
    """

    def on_loop(loop: Stmt) -> Stmt:
        if isinstance(loop.extent, tirx.IntImm):
            return loop
        marked = tirx.SeqStmt([tirx.Evaluate(tirx.call_extern("int32", "rolled")), loop.body])
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, marked)

    return tvm_ffi.structural_map(body, (tirx.For, on_loop))
