"""Which instructions and caches a CPU has. All that differs between instruction sets is here."""

import itertools
import os
import platform
import shlex
from functools import cache
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]


class Extension(NamedTuple):
    """Its names. Elsewhere it goes by the flag that Linux shows for it."""

    llvm: str
    numpy: str


class Architecture(NamedTuple):
    name: str
    extensions: dict[str, Extension]
    """All that kernels may use."""
    unused: tuple[str, ...]
    """LLVM's names of those that a CPU model may imply, but a hypervisor may hide."""
    levels: dict[str, frozenset[str]]
    """The generic targets, best first."""
    baseline: str
    """LLVM's model that implies no extension."""
    identity: tuple[str, ...]
    """The fields of /proc/cpuinfo that name a CPU."""
    test: str
    """In C, whether the CPU has an extension."""

    @property
    def triple(self) -> str:
        return f"{self.name}-linux-gnu"


def _named_alike(*flags: str) -> dict[str, Extension]:
    names = {flag: flag.replace("_", "") for flag in flags}
    return {flag: Extension(name, name.upper()) for flag, name in names.items()}


_V2 = {"sse4_2": Extension("sse4.2", "SSE42"), **_named_alike("popcnt")}
_V3 = {
    **_V2,
    "abm": Extension("lzcnt", "LZCNT"),
    "bmi1": Extension("bmi", "BMI"),
    "fma": Extension("fma", "FMA3"),
    **_named_alike("avx", "avx2", "bmi2", "f16c", "movbe"),
}
_V4 = _V3 | _named_alike("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
X86 = Architecture(
    "x86_64",
    _V4
    | _named_alike("avx512vbmi", "avx512ifma", "gfni")
    | _named_alike(
        *(f"avx512_{part}" for part in ["bf16", "bitalg", "vbmi2", "vnni", "vpopcntdq"])
    ),
    unused=(
        *("sse4a", "fma4", "xop", "tbm", "avx512fp16", "avx10.1", "avx10.2"),
        *("avxvnni", "avxvnniint8", "avxvnniint16", "avxifma", "avxneconvert"),
        *("egpr", "ndd", "nf", "zu", "cf", "ccmp", "ppx", "push2pop2"),  # APX
    ),
    levels={f"x86-64-v{n}": frozenset(own) for n, own in ((4, _V4), (3, _V3), (2, _V2))},
    baseline="x86-64",
    identity=("vendor_id", "cpu family", "model"),
    # Some releases of GCC see no extension at all, unless Intel or AMD made the CPU.
    test='__builtin_cpu_supports("{llvm}") || !__builtin_cpu_supports("sse2")',
)
ARM = Architecture(
    "aarch64",
    {
        "asimd": Extension("neon", "ASIMD"),
        "asimddp": Extension("dotprod", "ASIMDDP"),
        "asimdhp": Extension("fullfp16", "ASIMDHP"),
    },
    unused=(),
    levels={"aarch64": frozenset({"asimd"})},
    baseline="generic",
    identity=("CPU implementer", "CPU part"),
    test="getauxval(AT_HWCAP) & HWCAP_{numpy}",
)
ARCHITECTURES = {each.name: each for each in (X86, ARM)}
LEVELS = X86.levels | ARM.levels


class Cpu(NamedTuple):
    name: str
    flags: frozenset[str]

    @property
    def architecture(self) -> Architecture:
        return ARM if "asimd" in self.flags else X86

    @property
    def is_host(self) -> bool:
        return self.name == host().name

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.flags else 32 if "avx2" in self.flags else 16

    @property
    def has_masks(self) -> bool:
        """Whether any load, store or arithmetic can leave out lanes, at no cost."""
        return "avx512bw" in self.flags

    @property
    def has_few_registers(self) -> bool:
        """NEON has as many as AVX-512, but copies each constant that a multiply-add overwrites."""
        return "avx512f" not in self.flags

    def masks_loads_of(self, itemsize: int) -> bool:
        return self.has_masks or ("avx" in self.flags and itemsize >= 4)

    @property
    def rounds_to_bfloat16(self) -> bool:
        return "avx512_bf16" in self.flags

    @property
    def level(self) -> str:
        """The best generic target that this CPU can run."""
        own = self.architecture
        return next((name for name in own.levels if self.flags >= LEVELS[name]), own.baseline)

    @property
    def lacking(self) -> list[str]:
        """What the host would need in order to run code for this CPU."""
        if self.architecture is not host().architecture:
            return [f"an {self.architecture.name} CPU"]
        # A stored bundle may name extensions that are now unused, which only Linux can tell.
        others = set(_cpuinfo().get("flags", "").split()) - self.architecture.extensions.keys()
        return sorted(self.flags - host().flags - others)


@cache
def _cpuinfo() -> dict[str, str]:
    with open("/proc/cpuinfo") as lines:
        pairs = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        return {key.strip(): value.strip() for key, _, value in pairs}


@cache
def host() -> Cpu:
    """NumPy has asked the CPU itself, which is right under an emulator too."""
    own = ARCHITECTURES.get(platform.machine())
    if not own or platform.system() != "Linux":
        raise RuntimeError("tvm_reduce runs only on Linux, on x86-64 or aarch64")
    name = "-".join(_cpuinfo().get(field, "unknown") for field in own.identity).lower()
    flags = (flag for flag, names in own.extensions.items() if __cpu_features__[names.numpy])
    return Cpu(name if own is X86 else f"{own.name}-{name}", frozenset(flags))


@cache
def cache_bytes() -> dict[int, int]:
    """By level, what one core of the host can use. `sysconf` gives the whole socket's instead."""
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return {
        int(size.with_name("level").read_text()): int(size.read_text().rstrip("K\n")) << 10
        for size in sizes
    }


def compiler_for(architecture: Architecture) -> list[str]:
    """The command that compiles and links C. $CC is for the architecture in it, or the host's."""
    chosen, native = os.environ.get("CC", ""), host().architecture
    named = next((each for name, each in ARCHITECTURES.items() if name in chosen), native)
    usual = "cc" if architecture is native else f"{architecture.triple}-gcc"
    return (shlex.split(chosen) if named is architecture else []) or [usual]
