"""The C source that ties an exported library together: its tables, and a line for each export.

The tables are the planner's own structs, written out word by word.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, get_origin

import numpy as np

from ..api import functions as public
from ..cpu import Cpu
from ..dtypes import NAMES
from ..kernel import Copy, Decisions, Kernel
from ..ops.declare import FUNCTIONS, Form, Op
from ..ops.stages import Stage
from ..runtime import compiled
from ..runtime.descriptions import VARIANTS, Description
from ..runtime.loading import copy_variant, routine_symbol
from ..runtime.signatures import Fields, c_text, padded
from ..store.names import kernel_symbol
from ..store.settings import Settings
from .catalogue import copies_for

MOST_PARAMETERS, MOST_CHOICES, MOST_WORDS, USAGE_BYTES = 12, 8, 3, 128
_ARRAY, _AXIS, _GROUP_COUNT, _NUMBER = range(4)
_KINDS = {"axis": _AXIS, "channel_axis": _AXIS, "num_groups": _GROUP_COUNT}
_NOT_EXPORTED = ["keepdims", "ddof", "out", "initial", "dtype"]
_PLACEHOLDER = 0x7AB1_E5C0_DE00_0000
"""Plus a symbol's number, this stands for its address in a packed struct."""
_HEAD = """#include <stdlib.h>
#include <sys/auxv.h>
int tvm_reduce_run_function(void*, void*, void*, int), tvm_reduce_run_routine(void*, void*, void*);
int tvm_reduce_launch(), tvm_reduce_want_threads();
/* Not exported, so TVM's loader cannot put its own pool here. */
void* __TVMBackendParallelLaunch = tvm_reduce_launch;"""


def parameters_of(function: str) -> tuple[list[str], list[str]]:
    """An export's arguments, as in the public function, and then its results."""
    signature = inspect.signature(getattr(public, function))
    results = getattr(get_origin(signature.return_annotation), "_fields", ["out"])
    left_out = {*_NOT_EXPORTED, *FUNCTIONS[function][0].optional}
    return [name for name in signature.parameters if name not in left_out], list(results)


def usage_of(function: str) -> str:
    arguments, results = parameters_of(function)
    return f"{function}({', '.join(arguments + results)})"


def _places(op: Op, arguments: Sequence[str], results: Sequence[str]) -> list[int]:
    arrays = [arguments[0], *op.arrays[1:]]
    known = {name: place for names in (arrays, op.scalars) for place, name in enumerate(names)}
    return [
        *(known.get(name, -1) for name in arguments),
        *range(len(arrays), len(arrays) + len(results)),
    ]


def _finding_a_lack(cpu: Cpu) -> str:
    """A function that names an extension which the kernels need and the CPU lacks, if any."""
    own = cpu.architecture
    tests = {flag: own.test.format(**own.extensions[flag]._asdict()) for flag in sorted(cpu.flags)}
    lines = "".join(f'  if (!({test})) return "{flag}";\n' for flag, test in tests.items())
    return f"static const char* lacking(void) {{\n{lines}  return NULL;\n}}"


class Tables:
    def __init__(self, routines: Sequence[Description], settings: Settings) -> None:
        self._routines, self._settings = routines, settings
        self._general = {each.stage for each in routines if not each.call}
        self._symbols: dict[int, str] = {}  # by the placeholders of their addresses
        self._kernels: set[str] = set()
        self.functions = [
            name for name, ops in FUNCTIONS.items() if any(any(self._by_dtype(op)) for op in ops)
        ]

    def _address(self, symbol: str) -> int:
        placeholder = _PLACEHOLDER + len(self._symbols)
        self._symbols[placeholder] = symbol
        return placeholder

    def _kernel(self, kernel: Kernel | Copy, decisions: Decisions) -> int:
        symbol = f"__tvm_ffi_{kernel_symbol(kernel, decisions)}"
        self._kernels.add(symbol)
        return self._address(symbol)

    def _define(self, name: str, packed: bytes) -> str:
        words = np.frombuffer(packed, "<u8").tolist()
        initialisers = (
            f"[{at}]={self._symbols.get(word) or f'(void*){word:#x}'}"
            for at, word in enumerate(words)
            if word
        )
        return f"void* {name}[{len(words)}] = {{{','.join(initialisers)}}};"

    def _routine(self, routine: Description) -> str:
        stages = routine.stage_fields
        for number, (stage, fields) in enumerate(zip(routine.stages, stages)):
            fields["kernels"] = [0] * VARIANTS
            for variant in routine.variants(stage):
                fields["kernels"][variant] = self._kernel(*routine.kernel(number, variant))
            # A tuned call keeps its decisions here, but no kernel has its shape compiled in.
            fields["decisions"] = [each | {"fixed": 0} for each in fields["decisions"]]
        packed = compiled.packed_routine(routine.signature, stages)
        return self._define(routine_symbol(routine.stage, routine.call), packed)

    def _by_dtype(self, op: Op) -> Iterator[int]:
        for dtype in NAMES:
            stage = Stage(op.on(dtype), dtype) if dtype in op.dtypes else None
            yield (
                self._address(routine_symbol(stage, "")) if stage and stage in self._general else 0
            )

    def _choice(self, op: Op, places: Sequence[int]) -> Fields:
        low, high = op.when[1:3] if op.when else (0, 0)
        routines = list(self._by_dtype(op))
        return {
            "low": low,
            "high": high,
            "places": padded(places, MOST_PARAMETERS),
            "routines": routines,
        }

    def _function(self, name: str) -> str:
        ops, (arguments, results) = FUNCTIONS[name], parameters_of(name)
        arrays, when = {arguments[0], *ops[0].arrays, *results}, ops[0].when
        parameters = [
            {"name": c_text(each), "kind": _ARRAY if each in arrays else _KINDS.get(each, _NUMBER)}
            for each in arguments + results
        ]
        choices = [self._choice(op, _places(op, arguments, results)) for op in ops]
        words = {int(op.when.low): op.when.word for op in ops if op.when and op.when.word}
        fields = {
            "usage": c_text(usage_of(name), USAGE_BYTES),
            "form": Form.GROUPS if "num_groups" in arguments else ops[0].form,
            "count": len(parameters),
            "choice_count": len(choices),
            "deciding": arguments.index(when.argument) if when else -1,
            "words": [c_text(words.get(value, "")) for value in range(MOST_WORDS)],
            "parameters": padded(parameters, MOST_PARAMETERS, parameters[0]),
            "choices": padded(choices, MOST_CHOICES, choices[0]),
        }
        return f"""static {self._define(f"function_{name}", compiled.packed_function(fields))}
int __tvm_ffi_{name}(void* self, void* arguments, int count, void* result) {{
  return tvm_reduce_run_function(contents, function_{name}, arguments, count);
}}"""

    def _contents(self) -> str:
        cpu, copies = self._settings.cpu, np.zeros(2 * len(NAMES) ** 2, "uint64")
        for copy in copies_for(self._routines):
            copies[copy_variant(copy)] = self._kernel(copy, {})
        functions = {
            "want_threads": "tvm_reduce_want_threads",
            "launch": "tvm_reduce_launch",
            "allocate": "malloc",
            "release": "free",
        }
        machine: dict[str, Any] = {
            "cores": 0,  # It counts them itself.
            "copies": copies.reshape(-1, len(NAMES)).tolist(),
            **{field: self._address(symbol) for field, symbol in functions.items()},
        }
        fields = {
            "machine": machine,
            "target": c_text(cpu.name, 64),
            "lacking": self._address("lacking"),
            "is_checked": False,
        }
        return f"""{_finding_a_lack(cpu)}
static {self._define("contents", compiled.packed_contents(fields))}
int tvm_reduce_run(void* tables, void* call) {{
  return tvm_reduce_run_routine(contents, tables, call);
}}"""

    def source(self) -> str:
        definitions = [
            *map(self._routine, self._routines),
            self._contents(),
            *map(self._function, self.functions),
        ]
        return "\n".join(
            [_HEAD, *(f"int {symbol}();" for symbol in sorted(self._kernels)), *definitions, ""]
        )
