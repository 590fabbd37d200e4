"""Functions that are written out for one layout, as `dataclasses` writes its methods.

On small arrays, Python's loops and star-arguments would take longer than the kernel. The text
holds only this package's own names; every value comes in as a constant.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from .addresses import FIRST_FIELDS, array_address


@cache
def _compiled(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"FIRST_FIELDS": FIRST_FIELDS}
    exec(compile(source, "<tvm_reduce call>", "exec"), namespace)
    return namespace["bind"]


class Listing:
    def __init__(self, *arguments: str) -> None:
        self._lines = [f"def call({', '.join(arguments)}):"]
        self._constants: dict[str, Any] = {}
        self._arrays: list[Any] = []

    def constant(self, value: Any) -> str:
        """The name under which lines can use `value`."""
        name = f"constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def address_of(self, array: Any) -> str:
        """The name of a NumPy array's address. The array lives as long as the function."""
        self._arrays.append(array)
        return self.constant(array_address(array))

    def add(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def let(self, expression: str) -> str:
        name = f"local{len(self._lines)}"
        self.add(f"{name} = {expression}")
        return name

    def unpack(self, sequence: str, count: int) -> list[str]:
        names = [f"{sequence}{number}" for number in range(count)]
        if names:
            self.add(f"{', '.join(names)}, = {sequence}")
        return names

    def function(self) -> Callable[..., Any]:
        lines = [f"def bind({', '.join(self._constants)}):", *self._lines, "return call"]
        function = _compiled("\n    ".join(lines))(*self._constants.values())
        function.arrays = self._arrays
        return function
