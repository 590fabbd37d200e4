"""What a call would run, and with whose decisions."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..kernel import Copy, Decisions
from ..runtime import threads
from ..runtime.dispatch import Site, observed
from ..runtime.plans import Launch, Plan, plan_of
from ..store import folders


class KernelUse(NamedTuple):
    name: str
    pattern: str
    decisions: Decisions
    source: str
    """Whose decisions: "user", "shipped", "bundle" (or wheel) or "default"."""
    stale: bool
    """Whether a stale record was passed over."""
    shape_compiled_in: bool

    def __str__(self) -> str:
        decisions = " ".join(f"{name}={value}" for name, value in sorted(self.decisions.items()))
        notes = [
            self.source,
            *["stale record ignored"] * self.stale,
            *["shape compiled in"] * self.shape_compiled_in,
        ]
        return f"{self.name} ({', '.join(notes)}): {decisions}" if decisions else self.name


@dataclass(frozen=True)
class Explanation:
    cpu: str
    threads: int
    store: str
    bundle: str | None
    kernels: tuple[KernelUse, ...]
    """In the order in which they run."""
    pattern: str
    """Of the kernel that does most of the work."""

    def __str__(self) -> str:
        facts = {
            "cpu": self.cpu,
            "threads": self.threads,
            "store": self.store,
            "bundle": self.bundle,
            "pattern": self.pattern,
        }
        lines = [f"{name}: {value}" for name, value in facts.items() if value]
        return "\n".join([*lines, *(f"kernel: {use}" for use in self.kernels)])

    __repr__ = __str__


class _Caught(BaseException):
    """Stops the call before it builds or writes anything."""


def _use(launch: Launch, plan: Plan) -> KernelUse:
    kernel = launch.kernel
    if isinstance(kernel, Copy):
        return KernelUse(kernel.name, "copy", {}, "default", False, False)
    _, source, stale = plan.settings.choice(kernel.task, plan.name)
    return KernelUse(
        kernel.name, kernel.pattern, launch.decisions, source, stale, bool(kernel.fixed)
    )


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Describe the call `fn(*args, **kwargs)` without running it."""
    caller = threading.get_ident()

    def catch(site: Site) -> None:
        if threading.get_ident() == caller:
            raise _Caught(plan_of(site))

    try:
        with observed(catch):
            fn(*args, **kwargs)
    except _Caught as caught:
        plan: Plan = caught.args[0]
    else:
        raise ValueError(f"{fn!r} ran no tvm_reduce kernel")
    own, most = plan.settings, max((each.threads for each in plan.launches), default=1)
    return Explanation(
        own.cpu.name,
        min(most, threads.get_num_threads()),
        str(folders.root()),
        str(own.bundle.folder) if own.bundle else None,
        tuple(_use(launch, plan) for launch in plan.launches),
        plan.main.pattern if plan.main else "empty",
    )
