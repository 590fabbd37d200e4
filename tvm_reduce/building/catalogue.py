"""Every kernel that a public function can come to need."""

from collections.abc import Iterable, Iterator

from ..calls.prepared import step_for
from ..dtypes import FLOATS, HALVES, real_type
from ..kernel import Decisions, Kernel
from ..maths.declare import OPS, Role
from ..maths.norms import NORMS
from ..planning.frames import named
from ..planning.planner import Step
from ..runtime.settings import Settings
from ..schedules.space import SIZES

_USUAL_SHORT_ROWS = (2, 3, 4)
"""Other lengths get a kernel of their own on demand, or run as medium rows from a bundle."""
_PLAIN = """sum prod mean max min minmax argmax argmin logsumexp var std mean_var
    nansum nanmean nanvar nanstd nanmax nanmin batch_norm_stats affine_channel"""
_SOFTMAX = ("softmax", "softmax_backward")
_NORM_GRADIENTS = ("norm_backward", "parameter_gradients")
PUBLIC_OPS: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _PLAIN.split()},
    "vector_norm": tuple(f"norm_{order}" for order in NORMS),
    "normalize": tuple(f"normalize_{order}" for order in NORMS),
    **{name: (name, "mean") for name in ("mean_var", "batch_norm_stats", "var")},
    **{name: (name, "nanmean", "sum") for name in ("nanvar", "nanstd")},
    "std": ("std", "mean"),
    "logsumexp": ("logsumexp", "max", "softmax"),
    "softmax": _SOFTMAX,
    "log_softmax": ("log_softmax", "log_softmax_backward"),
    "layer_norm": ("layer_norm", "layer_norm_saving", *_NORM_GRADIENTS),
    "group_norm": ("layer_norm", "layer_norm_saving", *_NORM_GRADIENTS),
    "rms_norm": ("rms_norm", "rms_norm_saving", *_NORM_GRADIENTS),
    "batch_norm": (
        "batch_norm",
        "batch_norm_training",
        "batch_norm_training_saving",
        "batch_norm_backward",
    ),
    "cross_entropy": ("cross_entropy", "marked_losses", "cross_entropy_backward"),
}
"""The kernel ops behind each public function."""
_ON_LOSSES = {"marked_losses": ("total_loss", "mean_loss", "tally", "max")}


def kernel_ops(public: Iterable[str]) -> list[str]:
    for name in public:
        if name not in PUBLIC_OPS:
            raise ValueError(f"op {name!r} is unknown; the ops are {', '.join(PUBLIC_OPS)}")
    return [op for name in public for op in PUBLIC_OPS[name]]


def _steps(op: str, dtype: str) -> Iterator[Step]:
    if dtype not in FLOATS and OPS[op].for_training:
        return
    step = step_for(op, dtype)
    yield step
    if OPS[step.op].statistic:
        yield from (step.partial, step.partial._replace(stage="finish"))
        yield from (step._replace(stage=stage) for stage in ("finish", "apply"))
    if step.program.maps or len(step.program.inputs) > 1:
        fields = step.partial.program.results if OPS[step.op].statistic else ()
        small = {each.dtype for each in (*step.program.inputs[1:], *fields)} | {dtype} & set(HALVES)
        yield from (Step("widen", own, "whole") for own in small)
    for follower in _ON_LOSSES.get(op, ()):
        yield from _steps(follower, real_type(dtype))
    if op == "cross_entropy":
        yield from _steps("invalid_targets", "int64")


def _variants(step: Step) -> Iterator[Kernel]:
    program = step.program
    for pattern in step.patterns if program.results else ():
        spreads = (False, True) if named(program, Role.PARAMETER) else (False,)
        if pattern == "short_rows":
            yield from (
                Kernel(*step, pattern, length=n, spread=spreads[-1]) for n in _USUAL_SHORT_ROWS
            )
        else:
            sizes = dict.fromkeys(step.size_class(size, pattern) for size in SIZES)
            yield from (
                Kernel(*step, pattern, size, spread=spread) for size in sizes for spread in spreads
            )


def general_kernels(
    ops: Iterable[tuple[str, str]], settings: Settings
) -> Iterator[tuple[Kernel, Decisions]]:
    """For these (op, dtype) pairs, on any shape."""
    for step in dict.fromkeys(step for op, dtype in ops for step in _steps(op, dtype)):
        for kernel in _variants(step):
            decisions = settings.choice(kernel.task).decisions
            yield kernel, {**decisions, "stream": 0}
            if kernel.program.maps:
                yield kernel, decisions
