# cython: language_level=3, infer_types=True, cdivision=True, legacy_implicit_noexcept=True
"""The planner for exported libraries. The linker drops all of this module that needs Python."""

include "planner/all.pxi"
include "exports/checks.py"
include "exports/arguments.py"
include "exports/entries.py"


cdef public int tvm_reduce_run_function(void* contents, void* function, void* arguments, int count) noexcept nogil:
    return run_function(<Contents*>contents, <Function*>function, <Argument*>arguments, count)


cdef public int tvm_reduce_run_routine(void* contents, void* tables, void* call) noexcept nogil:
    return run_routine(<Contents*>contents, <Tables*>tables, <Call*>call)
