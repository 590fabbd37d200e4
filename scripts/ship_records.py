"""Write this CPU's records, or those of TVM_REDUCE_TARGET, to tuning_logs/.

Run it after a tune, which has raced this CPU's stale winners. Other CPUs' folders stay as they are.
"""

import random

from tvm_reduce.store import records
from tvm_reduce.store.settings import is_current, target_cpu
from tvm_reduce.tuning.typical import general_tasks

MOST_PER_TASK = 64
"""Every tune trains on all the trials that are shipped, so they are a sample."""


def main() -> None:
    cpu = target_cpu()
    folder, own = records.SHIPPED / cpu.name, records.user_log(cpu)
    folder.mkdir(exist_ok=True)
    winners, trials = folder / records.FILE_NAME, folder / records.TRIALS_NAME
    ranked = [*records.read(winners, "winner"), *records.read(own, "winner")]
    tasks = {str(task): task for task in general_tasks()}
    general = (each for each in ranked if each.task in tasks and not each.call)
    last = {each.task: each.line() for each in general if is_current(each, tasks[each.task])}
    winners.write_text("".join(last.values()))
    measured = [*records.read(trials, "trial"), *records.read(own, "trial")]
    by_task: dict[tuple[str, bool], dict[str, None]] = {}
    for each in measured:
        if each.timings:
            by_task.setdefault((each.task, bool(each.call)), {})[each.line()] = None
    samples = (
        random.Random(0).sample(list(own), min(len(own), MOST_PER_TASK)) for own in by_task.values()
    )
    lines = [line for sample in samples for line in sample]
    trials.write_text("".join(lines))
    print(f"{len(last)} winners and {len(lines)} trials in {folder.resolve()}")


if __name__ == "__main__":
    main()
