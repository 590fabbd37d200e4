"""Run a call inside an exported library."""

import cython
from cython import NULL, address, bint, cfunc, declare, nogil, pointer
from cython.cimports.libc.setjmp import setjmp
from cython.cimports.libc.string import strcmp
from cython.cimports.posix.unistd import sysconf
from cython.cimports.tvm_reduce.runtime.exports.structs import (
    _SC_NPROCESSORS_ONLN,
    Contents,
    Function,
    Tables,
    TVMFFIErrorSetRaisedFromCStr,
)
from cython.cimports.tvm_reduce.runtime.planner.structs import Argument, Call, Plan

if not cython.compiled:
    from ..planner.calls import bind_call, plan_call
    from ..planner.memory import free_plan, start_plan
    from ..planner.messages import say
    from ..planner.running import run_plan
    from .arguments import read_function_call
    from .checks import check_cpu, check_file


@cfunc
@nogil
def run_tables(plan: pointer[Plan], tables: pointer[Tables]) -> bint:
    if not plan.machine.cores:  # Threads that race here all write the same number.
        plan.machine.cores = sysconf(_SC_NPROCESSORS_ONLN)
    if not (bind_call(plan, address(tables.signature)) and plan_call(plan, tables.stages)):
        return False
    if plan.lacks_kernels:
        say(plan.call, "this library has no kernel that casts between these dtypes")
        plan.call.error = "TypeError"
        return False
    return run_plan(plan)


@cfunc
@nogil
def run_routine(contents: pointer[Contents], tables: pointer[Tables], call: pointer[Call]) -> bint:
    """For the package, which has checked the library. On false, the call has the error."""
    plan = declare(Plan)
    start_plan(address(plan), call, address(contents.machine))
    succeeded: bint = run_tables(address(plan), tables)
    free_plan(address(plan))
    return succeeded


@cfunc
@nogil
def check_and_read(
    plan: pointer[Plan],
    contents: pointer[Contents],
    function: pointer[Function],
    arguments: pointer[Argument],
    count: cython.int,
) -> pointer[Tables]:
    """None if the call has an error."""
    if setjmp(plan.escape):
        return NULL
    if not contents.is_checked:
        check_file(plan, contents)
        check_cpu(plan, contents)
        contents.is_checked = True
    return read_function_call(plan, function, arguments, count)


@cfunc
@nogil
def run_function(
    contents: pointer[Contents],
    function: pointer[Function],
    arguments: pointer[Argument],
    count: cython.int,
) -> cython.int:
    """For any caller of TVM's runtime. Returns 0, or -1 with TVM's error raised."""
    call, plan = declare(Call), declare(Plan)
    start_plan(address(plan), address(call), address(contents.machine))
    tables = check_and_read(address(plan), contents, function, arguments, count)
    succeeded: bint = tables and run_tables(address(plan), tables)
    free_plan(address(plan))
    if succeeded:
        return 0
    if not strcmp(call.error, "AxisError"):  # Only NumPy knows that kind of ValueError.
        call.error = "ValueError"
    TVMFFIErrorSetRaisedFromCStr(call.error, call.message)
    return -1
