# What Cython's own declarations leave out of Linux and Python.

from cpython.object cimport PyObject

cdef extern from "<sys/mman.h>":
    enum: MREMAP_FIXED
    enum: MREMAP_MAYMOVE
    void* mremap(void*, size_t, size_t, int, ...)

cdef extern from "Python.h":
    ctypedef void* vectorcallfunc
    ctypedef struct PyFunctionObject
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    void PyFunction_SetVectorcall(PyFunctionObject*, vectorcallfunc)
    vectorcallfunc PyVectorcall_Function(object)
    ctypedef struct PyInterpreterState
    PyInterpreterState* PyInterpreterState_Get()
    void* _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState*)
    void* _PyEval_EvalFrameDefault

ctypedef object (*Caller)(object, PyObject**, size_t, PyObject*)
