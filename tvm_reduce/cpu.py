"""Which instructions and caches a CPU has."""

import itertools
import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

_V2 = {"sse4_2": "sse4.2", "popcnt": "popcnt"}
_V3 = {"abm": "lzcnt", "bmi1": "bmi"} | {
    name: name for name in ("avx", "avx2", "bmi2", "f16c", "fma", "movbe")
}
_V4 = {f"avx512{part}": f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl")}
_LATER = {
    f"avx512_{part}": f"avx512{part}"
    for part in ("bf16", "bitalg", "fp16", "vbmi2", "vnni", "vpopcntdq")
} | {name: name for name in ("avx512vbmi", "avx512ifma", "gfni", "sse4a", "fma4", "xop", "tbm")}
FEATURES = (
    _V2
    | _V3
    | _V4
    | _LATER
    | {"avx_vnni": "avxvnni", "avx_ifma": "avxifma", "apx_f": "egpr", "3dnowprefetch": "prfchw"}
)
"""Linux's and LLVM's names for every extension that LLVM may use in these kernels."""
LEVELS = {"x86-64-v4": _V2 | _V3 | _V4, "x86-64-v3": _V2 | _V3, "x86-64-v2": _V2}


class Cpu(NamedTuple):
    name: str
    flags: frozenset[str]

    @property
    def is_host(self) -> bool:
        return self.name == host().name

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.flags else 32 if "avx2" in self.flags else 16

    @property
    def level(self) -> str:
        """The best generic target that this CPU can run."""
        return next((name for name, flags in LEVELS.items() if self.flags >= set(flags)), "x86-64")


@cache
def host() -> Cpu:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise RuntimeError("tvm_reduce runs on x86-64 Linux only")
    with open("/proc/cpuinfo") as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        info = {key.strip(): value.strip() for key, _, value in pairs}
    name = f"{info['vendor_id']}-{info['cpu family']}-{info['model']}".lower()
    return Cpu(name, frozenset(info["flags"].split()) & frozenset(FEATURES))


@cache
def cache_bytes() -> dict[int, int]:
    """By level, what one core of the host can use. `sysconf` gives the whole socket's instead."""
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return {
        int(size.with_name("level").read_text()): int(size.read_text().rstrip("K\n")) << 10
        for size in sizes
    }
