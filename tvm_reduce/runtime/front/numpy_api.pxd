# The two functions of NumPy's C API that its own declarations leave out.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t
cimport numpy

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, numpy.dtype, int, int64_t*, int64_t*, void*, int, PyObject*)
    object PyArray_Scalar(void*, numpy.dtype, PyObject*)
