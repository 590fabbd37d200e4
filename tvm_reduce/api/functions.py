"""All public functions. A call of one runs its compiled twin."""

from typing import TYPE_CHECKING

from ..ops.declare import FUNCTIONS
from ..runtime import compiled as call_path
from .losses import *  # noqa: F403
from .normalizations import *  # noqa: F403
from .reductions import *  # noqa: F403

if not TYPE_CHECKING:  # A type checker reads the imports instead.
    from . import compiled

    __all__ = list(FUNCTIONS)
    for _name in FUNCTIONS:
        call_path.redirect(globals()[_name], vars(compiled)[_name])
        globals()[_name].__module__ = "tvm_reduce"  # Pickles then name no inner module.
