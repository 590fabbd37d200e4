"""Allocate the results that the planner has laid out."""

from typing import Any

import cython
from cython import NULL, address, cast, cfunc, declare, pointer
from cython.cimports import numpy as cnp
from cython.cimports.cpython.object import PyObject, PyTypeObject
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.cpython.tuple import PyTuple_New, PyTuple_SET_ITEM
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.front.numpy_api import (
    PyArray_NewFromDescr,
    PyArray_Scalar,
    PyDataMem_SetHandler,
)
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    DTYPES,
    FEWEST_REUSED_BYTES,
    MOST_DIMS,
    DLTensor,
    View,
)

from tvm_reduce.dtypes import NAMES, numpy_dtype

if not cython.compiled:
    from .pages import start_reusing
    from .reading import tensors

numpy_dtypes = declare(list, [None] * DTYPES)


@cfunc
def descriptor_of(dtype: cython.int) -> Any:
    if numpy_dtypes[dtype] is None:
        numpy_dtypes[dtype] = numpy_dtype(NAMES[dtype])
    return numpy_dtypes[dtype]


@cfunc
def bytes_in(view: pointer[View]) -> int64_t:
    size = view.unit
    for dim in range(view.ndim):
        size *= view.shape[dim]
    return size


@cfunc
def new_array(view: pointer[View]) -> object:
    if bytes_in(view) < FEWEST_REUSED_BYTES:
        return allocated_array(view)
    usual = start_reusing()
    try:
        return allocated_array(view)
    finally:
        PyDataMem_SetHandler(usual)


@cfunc
def allocated_array(view: pointer[View]) -> object:
    strides, descriptor = declare(int64_t[MOST_DIMS]), descriptor_of(view.dtype)
    for dim in range(view.ndim):
        strides[dim] = view.strides[dim] * view.unit
    Py_INCREF(descriptor)  # NumPy takes this reference.
    kind = cast(pointer[PyTypeObject], cnp.ndarray)
    array = PyArray_NewFromDescr(kind, descriptor, view.ndim, view.shape, strides, NULL, 0, NULL)
    view.data = cnp.PyArray_BYTES(cast(cnp.ndarray, array))
    return array


@cfunc
def new_scalar(view: pointer[View]) -> object:
    """From a result that has been computed."""
    return PyArray_Scalar(view.data, descriptor_of(view.dtype), cast(pointer[PyObject], NULL))


@cfunc
def tuple_of(numbers: pointer[int64_t], count: cython.int) -> tuple[int, ...]:
    made = PyTuple_New(count)
    for place in range(count):
        number: object = numbers[place]
        Py_INCREF(number)
        PyTuple_SET_ITEM(made, place, number)
    return made


@cfunc
def new_tensor(view: pointer[View]) -> object:
    """A storage around reused pages could not be resized, so PyTorch allocates."""
    allocate = tensors.allocate if bytes_in(view) < 4 << 20 else tensors.allocate_large
    shape, strides = tuple_of(view.shape, view.ndim), tuple_of(view.strides, view.ndim)
    tensor, own = allocate(shape, strides, tensors.dtypes[view.dtype]), declare(DLTensor)
    if tensors.exchange.view(cast(cython.p_void, tensor), address(own)):
        raise RuntimeError("a new tensor cannot be read")
    view.data = own.data + own.byte_offset
    return tensor
