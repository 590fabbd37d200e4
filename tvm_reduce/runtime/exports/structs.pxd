# The tables that building/tables.py writes into an exported library.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from tvm_reduce.runtime.planner.structs cimport (
    DTYPES, MOST_STAGES, NAME_BYTES, Argument, Machine, Signature, Stage
)

cdef enum:
    MOST_PARAMETERS = 12
    MOST_CHOICES = 8
    MOST_WORDS = 3
    USAGE_BYTES = 128

cdef enum:
    ARRAY, AXIS, GROUP_COUNT, NUMBER

cdef struct Tables:
    # A routine. The library holds only the stages that it has.
    Signature signature
    Stage stages[MOST_STAGES]

cdef struct Parameter:
    char name[NAME_BYTES]
    int kind

cdef struct Choice:
    # One of a function's ops.
    double low, high  # the values of the deciding parameter for which it runs
    int places[MOST_PARAMETERS]  # among the call's views or scalars, or -1
    size_t routines[DTYPES]

cdef struct Function:
    char usage[USAGE_BYTES]
    int form, count, choice_count
    int deciding  # the parameter, or -1
    char words[MOST_WORDS][NAME_BYTES]  # that may be given for its values 0, 1 and 2
    Parameter parameters[MOST_PARAMETERS]
    Choice choices[MOST_CHOICES]

ctypedef const char* (*Finder)() noexcept nogil

cdef struct Contents:
    Machine machine
    char target[2 * NAME_BYTES]
    size_t lacking  # a Finder of an extension that the kernels need and the CPU lacks
    bint is_checked


# More of what TVM's runtime passes around. An object's content follows its header.

cdef enum:
    TRUTH_ARGUMENT = 2
    DLTENSOR_ARGUMENT = 7
    TEXT_ARGUMENT = 8
    SHORT_TEXT_ARGUMENT = 11
    TEXT_OBJECT = 65
    SHAPE_OBJECT = 69
    TENSOR_OBJECT = 70
    ARRAY_OBJECT = 71
    HEADER_BYTES = 24

cdef struct Sequence:
    void* items
    int64_t count

cdef extern from "<dlfcn.h>" nogil:
    ctypedef struct Dl_info:
        const char* dli_fname
    int dladdr(const void*, Dl_info*)

cdef extern from * nogil:
    "void TVMFFIErrorSetRaisedFromCStr(const char*, const char*);"
    void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message)

cdef extern from "<unistd.h>":
    enum: _SC_NPROCESSORS_ONLN
