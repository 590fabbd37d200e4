from .losses import *  # noqa: F403
from .normalizations import *  # noqa: F403
from .reductions import *  # noqa: F403
