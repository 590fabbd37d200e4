# What NumPy's own declarations leave out of its C API.

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t
cimport numpy

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, numpy.dtype, int, int64_t*, int64_t*, void*, int, PyObject*)
    object PyArray_Scalar(void*, numpy.dtype, PyObject*)

    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
        void* (*realloc)(void*, void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object)
