"""What a call would run, and with whose decisions."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .calls.arrays import view_of
from .calls.dispatch import Site, observed
from .kernel import Decisions
from .runtime import folders, settings, threads


class KernelUse(NamedTuple):
    name: str
    pattern: str
    decisions: Decisions
    source: str
    """Whose decisions: "user", "shipped", "bundle" or "default"."""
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
        return f"{self.name} ({', '.join(notes)}): {decisions}"


@dataclass(frozen=True)
class Explanation:
    cpu: str
    threads: int
    store: str
    bundle: str | None
    kernels: tuple[KernelUse, ...]
    """In the order in which they run. Empty if x is empty or has to be taken in pieces."""

    @property
    def pattern(self) -> str:
        return next((use.pattern for use in self.kernels if "widen" not in use.name), "pieces")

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


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Describe the call `fn(*args, **kwargs)` without running it."""
    caller = threading.get_ident()

    def catch(site: Site) -> Callable[[], None]:
        if threading.get_ident() == caller:
            raise _Caught(site)
        return lambda: None

    try:
        with observed(catch):
            fn(*args, **kwargs)
    except _Caught as caught:
        site: Site = caught.args[0]
    else:
        raise ValueError(f"{fn!r} ran no tvm_reduce kernel")
    plan = site.prepared.plan(
        site.x, site.parameters, None if site.out is None else view_of(site.out)
    )
    own, uses, most = settings.current(), [], 1
    if plan:
        for launch in plan.launches:
            kernel, most = launch.kernel, max(most, launch.threads)
            _, source, stale = own.choice(kernel.task, plan.problem.signature)
            uses.append(
                KernelUse(
                    kernel.name, kernel.pattern, launch.decisions, source, stale, bool(kernel.fixed)
                )
            )
    bundle = str(own.bundle.folder) if own.bundle else None
    return Explanation(
        own.cpu.name, min(most, threads.get_num_threads()), str(folders.root()), bundle, tuple(uses)
    )
