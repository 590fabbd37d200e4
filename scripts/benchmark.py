"""Time tvm_reduce against its peers. docs/speed.md has the method."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer
from bench import report
from bench.cases import backward_cases, forward_cases
from bench.libraries import LIBRARIES, LIMITS, OURS, PEERS


def fail_on(wrong: list[report.Result]) -> None:
    if wrong:
        raise SystemExit(f"wrong results: {[str(each.case) for each in wrong]}")


def main(
    seed: Annotated[int, typer.Option(help="Draws the odd shapes.")] = 0,
    peer: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(PEERS)}. Default: all.")
    ] = None,
    only: Annotated[str, typer.Option(help="A regular expression for the cases' names.")] = "",
    output: Annotated[
        Path | None, typer.Option(help="Write speed-cases.md and speed.png here.")
    ] = None,
    sweeps: Annotated[
        bool, typer.Option(help="Look for cliffs and time start-up instead.")
    ] = False,
    programs: Annotated[
        bool, typer.Option(help="Time new shapes, views and whole scripts instead.")
    ] = False,
    keywords: Annotated[
        bool, typer.Option(help="Time masks, weights and Moments instead.")
    ] = False,
    enable: Annotated[
        bool, typer.Option(help="Time PyTorch's own calls with and without enable() instead.")
    ] = False,
) -> None:
    if keywords or enable:
        run = import_module("bench.enabled" if enable else "bench.keywords").run
        text, wrong = run(seed, only)
        print(text)
        fail_on(wrong)
        return
    if sweeps or programs:
        from bench.programs import PROGRAMS
        from bench.sweeps import SWEEPS

        checks = SWEEPS * sweeps + PROGRAMS * programs
        print(report.table(("Check", "Measured"), (row for check in checks for row in check())))
        return
    if unknown := set(peer or ()) - set(PEERS):
        raise typer.BadParameter(f"no such peer: {unknown.pop()}")
    cases = [
        each for each in forward_cases(seed) + backward_cases(seed) if re.search(only, str(each))
    ]
    results = report.timed(cases, [*OURS, *(peer or PEERS), *LIMITS], LIBRARIES)
    text = report.markdown(results, " ".join(["python scripts/benchmark.py", *sys.argv[1:]]))
    print(text)
    if output:
        (output / "speed-cases.md").write_text(text)
        report.chart(results, output / "speed.png")
    fail_on([each for each in results if not each.is_right])


if __name__ == "__main__":
    typer.run(main)
