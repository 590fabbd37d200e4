"""Partial states that are kept outside a call: by `Moments`, and between Dask blocks."""

from collections.abc import Sequence

from .pieces import Array, Job, empty_in_order, memory_order, numbered


def finish(job: Job, states: Sequence[Array]) -> list[Array]:
    """Merge states along the job's axes, which stay with length 1, into its per-output results.

    For a statistic's own op, those results are a state again.
    """
    step = job.step._replace(stage="finish")
    job = job._replace(arrays=numbered("state", states))
    order = memory_order(job.lead)
    results = {
        name: empty_in_order(job.output_shape, dtype, order)
        for name, _, dtype in step.program.results
    }
    if job.lead.size:
        job.derived(step, results).run()
    return list(results.values())
