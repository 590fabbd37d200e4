"""Write the records in use for this CPU, or for TVM_REDUCE_TARGET, to tuning_logs/."""

from tvm_reduce.store import records
from tvm_reduce.store.settings import Settings, target_cpu
from tvm_reduce.tuning.cases import general_tasks


def main() -> None:
    own = Settings(target_cpu())
    chosen = [record for _, record in own.winners.get((records.THREADS, ""), [])[:1]]
    for task in general_tasks():
        decisions = own.choice(task).decisions
        ranked = (record for _, record in own.winners.get((str(task), ""), ()))
        chosen += [record for record in ranked if record.decisions is decisions]
    path = records.SHIPPED / own.cpu.name / records.FILE_NAME
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(record.line() for record in chosen))
    print(f"{len(chosen)} records in {path.resolve()}")


if __name__ == "__main__":
    main()
