"""Other libraries' arrays. Each adapter registers here, and is imported when one is first seen."""

import sys
from collections.abc import Callable
from typing import Any, Protocol


class Adapter(Protocol):
    def takes(self, site: Any) -> bool:
        """Whether the library has to know of the call: to trace it, or to put it off."""

    def run(self, site: Any) -> Any:
        """A call that it takes."""

    def plain(self, value: Any, name: str, is_written: bool) -> Any:
        """`value` as the call path can read it, or an error that says why it cannot."""

    def loss_dtype(self, logits: Any) -> Any:
        """The dtype in which the library gives its own losses, or None for that of the logits."""


_registered: list[tuple[str, str, Callable[[], Adapter]]] = []


def register(module: str, type_name: str, load: Callable[[], Adapter]) -> None:
    _registered.append((module, type_name, load))


def adapter_for(value: Any) -> Adapter | None:
    for module, type_name, load in _registered:
        # Without importing the module, which another thread may be halfway through importing.
        if isinstance(value, getattr(sys.modules.get(module), type_name, ())):
            return load()
    return None
