"""The `tvm-reduce` command."""

import importlib.util
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from .building import bundles
from .building.catalogue import (
    KEYWORDS,
    USUAL_DTYPES,
    Pair,
    calls_of,
    kernels_for,
    ops_of,
    routines_for,
    with_keywords,
)
from .building.linking import link
from .building.tables import Tables
from .cpu import Cpu, host
from .dtypes import ITEMSIZE
from .kernel import Copy, Decisions, Kernel, Task
from .ops.declare import FUNCTIONS, Op
from .runtime import threads
from .schedules.space import FAMILIES
from .store import folders, records, settings
from .store.builders import Builders, Wanted, wanted
from .store.bundle import read_targets
from .store.libraries import require_compiler
from .store.names import object_name
from .store.settings import Settings, target_cpu
from .store.worker import Worker
from .tuning.cases import Case
from .tuning.typical import general_tasks
from .tuning.workload import read_workload

if TYPE_CHECKING:
    from .tuning.contest import Contest

SHOWN_GAINS = 8
app = typer.Typer(
    help="Tune, build and inspect tvm_reduce's kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

Ops = Annotated[
    list[str] | None,
    typer.Option("--op", metavar="NAME", help="Only this function. May be repeated."),
]
Workload = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="Only the calls in this file, from tr.record."),
]


@contextmanager
def _command() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo("interrupted; all that was finished is kept", err=True)
        raise typer.Exit(130) from None


def _progress() -> Progress:
    columns = TextColumn("{task.description:44}", markup=False), BarColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, refresh_per_second=1)


def _build(libraries: Wanted, cpu: Cpu) -> Path:
    builders = Builders()
    try:
        with _progress() as progress:
            bar = progress.add_task(f"building for {cpu.name}", total=len(libraries))
            return builders.build(libraries, cpu, lambda: progress.advance(bar))
    finally:
        builders.stop()


def _kernels_of(cases: Iterable[Case], own: Settings) -> list[tuple[Kernel | Copy, Decisions]]:
    """Just what these calls run."""
    settings.use(own)
    return [launch[:2] for case in cases for launch in case.plan().launches]


def _export(pairs: Sequence[Pair], own: Settings, output: Path) -> Path:
    require_compiler(own.cpu)
    routines = routines_for(pairs, own)
    objects = wanted(kernels_for(routines), object_name)
    library = link(Tables(routines, own), _build(objects, own.cpu), objects, own.cpu)
    return bundles.add_target(output, library, pairs, own)


def _dtypes(names: Sequence[str] | None) -> Sequence[str]:
    if unknown := set(names or ()) - set(ITEMSIZE):
        raise ValueError(
            f"dtype {unknown.pop()!r} is unknown; the dtypes are {', '.join(ITEMSIZE)}"
        )
    return names or USUAL_DTYPES


def _targets(names: Sequence[str] | None) -> list[Cpu]:
    describer = Worker()
    try:
        cpus = [
            describer.call("codegen.library:describe", name) for name in dict.fromkeys(names or ())
        ]
    finally:
        describer.stop()
    return cpus or [target_cpu()]


def _is_among(recorded: Op, ops: Sequence[Op]) -> bool:
    """A training step records the ops of the gradient, too."""
    return any(
        recorded.declared is stage.op.declared
        for op in ops
        for dtype in ITEMSIZE
        for stage in calls_of(op, dtype)
    )


def _print_summary(contests: Sequence[Contest], stored: int, learnt: int) -> None:
    gains = {
        each: each.default_seconds / each.tuned_seconds
        for each in contests
        if each.tuned_seconds > 0
    }
    faster = sorted((each for each in gains if gains[each] >= 1.02), key=lambda each: -gains[each])
    table = Table("kernels", "default (us)", "tuned (us)", "gain", box=None)
    for each in faster[:SHOWN_GAINS]:
        times = (f"{seconds * 1e6:.1f}" for seconds in (each.default_seconds, each.tuned_seconds))
        table.add_row(str(each), *times, f"{gains[each]:.2f}x")
    console.print(f"The cost model knew {stored} trials, and learnt from {learnt - stored} more.")
    if faster:
        console.print(table)
    if gains:
        mean = statistics.geometric_mean(gains.values())
        console.print(
            f"{len(faster)} of {len(gains)} tasks beat their defaults: {mean:.2f}x over all."
        )
    if waiting := sum(not each.batches and not each.exhausted for each in contests):
        console.print(f"{waiting} had no turn; another run starts with those.")


@app.command()
def tune(
    minutes: Annotated[float, typer.Option(min=0.05, max=10_000, help="How long to tune.")] = 10,
    op: Ops = None,
    workload: Workload = None,
) -> None:
    """Search for this CPU's best schedules. A later run goes on from this one."""
    with _command():
        ops, cpu = ops_of(op or list(FUNCTIONS)), target_cpu()
        settings.use(Settings(cpu))
        calls = (
            [
                each
                for each in read_workload(workload, to_run=True)
                if not op or _is_among(each[0].op, ops)
            ]
            if workload
            else None
        )
        if not importlib.util.find_spec("xgboost"):
            raise RuntimeError(
                'tuning needs XGBoost: install the extra, as in pip install ".[tune]"'
            )
        from .tuning.tuner import tuner  # It imports XGBoost.

        with tuner(cpu, console.print) as own, _progress() as progress:
            start, seconds, stored = time.monotonic(), minutes * 60, own.model.size
            bar = progress.add_task("drawing shapes", total=seconds)
            if calls is None:
                own.add_families({each.family for each in ops} if op else set(FAMILIES))
            else:
                own.add_workload(calls)

            def show(contest: Contest) -> None:
                progress.update(bar, description=str(contest), completed=time.monotonic() - start)

            def deadline() -> float:
                """Exporting comes out of the same budget."""
                return start + seconds - 2 - 0.1 * sum(bool(each.batches) for each in own.contests)

            own.run(deadline, show)
        cases = (each.cases[0] for each in own.contests if each.batches)
        folder = _build(wanted(_kernels_of(cases, Settings(cpu))), cpu)
        _print_summary(own.contests, stored, own.model.size)
        console.print(f"records: {records.user_log(cpu)}\nlibraries: {folder}")


@app.command()
def build(
    op: Ops = None,
    workload: Workload = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CPU",
            help="x86-64-v3, x86-64-v4, aarch64 or an LLVM CPU name. May be repeated. "
            "Default: this CPU.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write a bundle here, or add to one.")
    ] = None,
    wheel: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write the wheel tvm-reduce-kernels here.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help=f"May be repeated. Default: {', '.join(USUAL_DTYPES)}.")
    ] = None,
    keyword: Annotated[
        list[str] | None,
        typer.Option(help=f"Also build for calls with {', '.join(KEYWORDS)}. May be repeated."),
    ] = None,
) -> None:
    """Build kernels ahead of time: into the store, or as one library for each target."""
    with _command(), tempfile.TemporaryDirectory() as spare:
        settings.use(Settings(target_cpu()))
        cases = [case for case, _ in read_workload(workload, to_run=False)] if workload else []
        pairs = [(case.op, case.dtype) for case in cases]
        if op or not workload:
            pairs += itertools.product(
                with_keywords(ops_of(op or list(FUNCTIONS)), keyword or ()), _dtypes(dtype)
            )
        cpus, folder = _targets(target), output or Path(spare)
        for cpu in cpus:
            require_compiler(cpu)
        for each in filter(None, (output, wheel)):
            bundles.check_folder(each)
        for own in map(Settings, cpus):
            if output or wheel:
                library = _export(pairs, own, folder)
                console.print(f"built {library if output else own.cpu.name}")
            else:
                kernels = [*kernels_for(routines_for(pairs, own)), *_kernels_of(cases, own)]
                libraries = wanted(kernels)
                console.print(f"{len(libraries)} libraries are in {_build(libraries, own.cpu)}")
        if wheel:
            for path in bundles.write_wheels(folder, cpus, wheel):
                console.print(f"built {path}")


@app.command()
def upgrade(
    bundle: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Its folder.")],
) -> None:
    """Build a bundle again with this release: the same targets, ops, dtypes and records."""
    with _command():
        bundles.check_folder(bundle)
        for target in read_targets(bundle).values():
            name, flags = target.cpu
            cpu = Cpu(name, flags.intersection(target.cpu.architecture.extensions))
            library = _export(bundles.pairs_in(target), Settings(cpu, target), bundle)
            console.print(f"built {library}")


@app.command()
def info() -> None:
    """Show the CPU, the threads, the store, and whose decisions each kernel uses."""
    with _command():
        own = settings.current()
        console.print(
            f"cpu: {host().name} ({host().level})\ntarget: {own.cpu.name}\nstore: {folders.root()}"
        )
        for label, each in (("bundle", own), ("installed kernels", own.installed)):
            if each and each.bundle:
                console.print(f"{label}: {each.bundle.library or each.bundle.folder}")
        console.print(f"threads: {threads.get_num_threads()}")
        table = Table("kernels", "decisions", box=None)
        recorded = [
            (Task(*task.split("/")), call)
            for task, call in own.winners
            if call and task.count("/") == 2
        ]
        for task, call in [*((task, "") for task in sorted(general_tasks())), *recorded]:
            _, source, stale = own.choice(task, call)
            table.add_row(
                " ".join(call.split()[:3]) or str(task),
                source + " (a stale record is not applied)" * stale,
            )
        console.print(table)
        for family in dict.fromkeys(task.family for task in general_tasks()):
            members = (name for name, ops in FUNCTIONS.items() if ops[0].family == family)
            console.print(f"{family}: {', '.join(members) or 'backward passes'}")
