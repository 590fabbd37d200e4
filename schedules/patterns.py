"""The schedule of each access pattern."""

from .columns import Columns
from .rows import MediumRows, Rows
from .short_rows import ShortRows
from .tile import Tile

PATTERNS: dict[str, type[Tile]] = {
    "medium_rows": MediumRows,
    "rows": Rows,
    "long_rows": Rows,
    "short_rows": ShortRows,
    "columns": Columns,
    "narrow_columns": Columns,
}
