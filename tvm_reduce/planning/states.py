"""Partial states that are kept outside a call: by `Moments`, and between Dask blocks."""

from collections.abc import Mapping, Sequence

from .pieces import Array, Job, empty_in_order, memory_order, numbered
from .planner import Step


def finish(
    step: Step,
    states: Sequence[Array],
    axes: tuple[int, ...],
    scalars: Mapping[str, float],
    size: int = 0,
) -> list[Array]:
    """Merge states along `axes`, which stay with length 1, into the step's per-output results.

    For a statistic's own op, those results are a state again.
    """
    step = step._replace(stage="finish")
    job = Job.whole(step, numbered("state", states), axes, scalars)._replace(size=size)
    order = memory_order(job.lead)
    results = {name: empty_in_order(job.output_shape, dtype, order) for name, _, dtype in step.program.results}
    if job.lead.size:
        job.derived(step, results).run()
    return list(results.values())
