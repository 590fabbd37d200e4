# cython: language_level=3, auto_pickle=False, annotation_typing=True
"""The first step of every replaced operator. Cython compiles it, as small calls pay for it."""

from typing import Any

import cython


@cython.final
@cython.cclass
class Gate:
    """Calls `small` if the first argument has fewer than `least` elements, and else `large`."""

    least: cython.longlong
    small: Any
    large: Any

    def __init__(self, least: int, small: Any, large: Any) -> None:
        self.least, self.small, self.large = least, small, large

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        size: cython.longlong = arguments[0].numel()
        return (self.small if size < self.least else self.large)(*arguments, **keywords)
