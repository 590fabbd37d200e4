"""A kernel's outside: its arguments, and the parallel loop over its tiles."""

from abc import ABC, abstractmethod

import tvm
from tvm import s_tir, tirx

from ..codegen.bfloat import with_native_rounding
from ..codegen.expressions import Expr, index
from ..codegen.memory import Memory
from ..codegen.nest import ROLLED, Nest, Stmt, kept_rolled
from ..codegen.temporaries import without_variables
from ..cpu import Cpu
from ..dtypes import ITEMSIZE, stored_as
from ..kernel import KEPT, LENGTH, OUTER_AXES, PLANES, POSITION, RANK, Copy, Geometry, Kernel


def ceil_div(a: Expr, b: Expr) -> Expr:
    return tirx.truncdiv(a + b - 1, b)


def _block(name: str, body: Stmt) -> Stmt:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], name, body))


class Grid(ABC):
    has_planes = True
    strides_in_bytes = False
    fixed: tuple[int, ...] = ()
    fixed_length = 0

    def __init__(self, kernel: Kernel | Copy, cpu: Cpu) -> None:
        self.kernel, self.program, self.cpu = kernel, kernel.program, cpu
        self.nest = Nest()
        self.memory = Memory(cpu, lead=self.program.arrays[0].name)
        self.roles = {operand.name: operand.role for operand in self.program.arrays}

    @abstractmethod
    def run(self) -> None:
        """Compute one tile, of `self.outputs` outputs."""

    def function(self) -> tirx.PrimFunc:
        geometry = tirx.Var("geometry", "int64")
        addresses = {name: tirx.Var(name, "int64") for name in self.roles}
        self.scalars = {each.name: tirx.Var(each.name, each.dtype) for each in self.program.scalars}
        self._read_geometry(geometry)
        tiles = self.nest.let("tiles_per_row", ceil_div(self.shape[KEPT], self.geometry.tile))
        count = tiles
        for extent in self.shape[:OUTER_AXES]:
            count = count * extent
        with self.nest.loop("tile", count) as tile:
            with self.nest.scope() as steps, self.nest.stack():
                self._enter(tile, tiles, addresses)
                self.run()
            self.nest.add(_block("tile", kept_rolled(tirx.SeqStmt(steps))))
        body = self.nest.body()
        if self.cpu.rounds_to_bfloat16:
            body = with_native_rounding(body, self.memory.helpers)
        helpers = tvm.ir.StringImm("\n".join([ROLLED, *self.memory.helpers.values()]))
        body = tirx.AttrStmt(0, "pragma_import_llvm", helpers, without_variables(body))
        root = _block("root", body)
        function = tirx.PrimFunc([geometry, *addresses.values(), *self.scalars.values()], root)
        # A stage that is placed twice must not define the same variables twice.
        sch = s_tir.Schedule(tirx.transform.ConvertSSA()(tvm.IRModule({"main": function})))
        sch.parallel(*sch.get_loops(sch.get_sblock("tile")))
        return sch.mod["main"].with_attr("global_symbol", self.kernel.name)

    def _read_geometry(self, address: Expr) -> None:
        names = [*self.roles, POSITION]
        table = self.nest.at_address("geometry_table", "int64", address)
        fields = len(Geometry._fields) - 2
        count = RANK * (1 + len(names)) + fields
        compiled_in = [index(number) for number in self.fixed]
        numbers = iter(compiled_in or [self.nest.let("g", table[index(i)]) for i in range(count)])

        def take(count: int) -> tuple[Expr, ...]:
            return tuple(next(numbers) for _ in range(count))

        self.shape = take(RANK)
        self.geometry = Geometry._make((self.shape, *take(fields), ()))
        self.strides = {name: take(RANK) for name in names}
        self.planes = self.shape[PLANES] if self.has_planes else index(1)
        self.length = index(self.fixed_length) if self.fixed_length else self.shape[LENGTH]

    def _enter(self, tile: Expr, tiles: Expr, addresses: dict[str, Expr]) -> None:
        """Point every array at the tile's first element."""
        let, corner = self.nest.let, []
        for extent in (tiles, *self.shape[OUTER_AXES - 1 : 0 : -1]):
            corner.append(let("at", tirx.truncmod(tile, extent)))
            tile = let("rest", tirx.truncdiv(tile, extent))
        corner = [tile, *corner[:0:-1], let("first", corner[0] * self.geometry.tile)]
        self.outputs = let("outputs", tirx.min(self.geometry.tile, self.shape[KEPT] - corner[KEPT]))

        def offset(name: str) -> Expr:
            return sum((at * stride for at, stride in zip(corner, self.strides[name])), index(0))

        self.origin = let("origin", self.geometry.origin + offset(POSITION))
        for name, _, dtype in self.program.arrays:
            start = addresses[name] + offset(name) * (
                1 if self.strides_in_bytes else ITEMSIZE[dtype]
            )
            self.memory.arrays[name] = self.nest.at_address(name, stored_as(dtype), start)
