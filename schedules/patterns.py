"""The schedule of each access pattern."""

from tvm import tirx

from ..cpu import Cpu
from ..kernel import Copy, Decisions, Kernel
from .columns import Columns
from .copies import Copies
from .pipeline import PipelinedRows
from .rows import MediumRows, Rows
from .short_rows import ShortRows
from .space import is_pipelined
from .tile import Tile

PATTERNS: dict[str, type[Tile]] = {
    "medium_rows": MediumRows,
    "rows": Rows,
    "long_rows": Rows,
    "short_rows": ShortRows,
    "columns": Columns,
    "narrow_columns": Columns,
}


def scheduled(kernel: Kernel | Copy, decisions: Decisions, cpu: Cpu) -> tirx.PrimFunc:
    if isinstance(kernel, Copy):
        return Copies(kernel, cpu).function()
    pattern = PipelinedRows if is_pipelined(kernel.stage, decisions) else PATTERNS[kernel.pattern]
    return pattern(kernel, decisions, cpu).function()
