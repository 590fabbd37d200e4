"""Read a call's arrays and arguments. Whatever is unusual is left to Python."""

from operator import index
from typing import Any

import cython
import numpy as np
from cython import NULL, address, bint, cast, cfunc, declare, exceptval, pointer
from cython.cimports import numpy as cnp
from cython.cimports.cpython.exc import PyErr_Clear
from cython.cimports.cpython.pycapsule import PyCapsule_GetPointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tvm_reduce.runtime.front.dlpack import Exchange
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    GROUPS,
    INT8,
    MOST_AXES,
    NO_DATA,
    SWAPPED,
    UINT8,
    Call,
    DLTensor,
    Signature,
    View,
)

if not cython.compiled:
    from ..planner.numbers import count_bits, dtype_of_tensor

cnp.import_array()


@cython.final
@cython.cclass
class Tensors:
    """What the call path needs from a library of tensors."""

    types: tuple[Any, ...]
    exchange: pointer[Exchange]
    is_watched: Any  # whether calls are being traced
    records_gradients: Any
    allocate: Any  # takes a shape, strides and one of `dtypes`
    allocate_large: Any
    dtypes: list[Any]
    before_writing: Any
    record: Any  # takes the arguments of `run`, for plain tensors that need a gradient

    def __init__(self, types: tuple[Any, ...], dtypes: list[Any], **functions: Any) -> None:
        table = getattr(types[0], "__dlpack_c_exchange_api__")  # noqa: B009  (Cython mangles it)
        self.exchange = cast(pointer[Exchange], PyCapsule_GetPointer(table, "dlpack_exchange_api"))
        self.types, self.dtypes = types, dtypes
        self.is_watched, self.records_gradients = (
            functions["is_watched"],
            functions["records_gradients"],
        )
        self.allocate, self.allocate_large = functions["allocate"], functions["allocate_large"]
        self.before_writing, self.record = functions["before_writing"], functions["record"]


tensors = declare(Tensors, None)


def read_tensors_with(library: Tensors) -> None:
    global tensors
    tensors = library


@cfunc
def is_array(value: object) -> bint:
    return type(value) is cnp.ndarray


@cfunc
@exceptval(-1)
def is_bfloat16(array: Any) -> cython.int:
    """ml_dtypes adds it to NumPy, under a number that may differ between processes."""
    return array.dtype.type.__name__ == "bfloat16"


@cfunc
@exceptval(-2)
def dtype_of_array(array: cnp.ndarray) -> cython.int:
    """-1 for a type that no kernel reads."""
    number, dtype = cnp.PyArray_TYPE(array), -1
    if number == cnp.NPY_FLOAT:
        dtype = FLOAT32
    elif number == cnp.NPY_DOUBLE:
        dtype = FLOAT64
    elif number == cnp.NPY_FLOAT16:
        dtype = FLOAT16
    elif number == cnp.NPY_BOOL:
        dtype = BOOL
    elif cnp.PyTypeNum_ISINTEGER(number):
        dtype = INT8 if cnp.PyTypeNum_ISSIGNED(number) else UINT8
        dtype += count_bits(cnp.PyArray_ITEMSIZE(array) - 1)
    elif cnp.PyTypeNum_ISUSERDEF(number) and is_bfloat16(array):
        dtype = BFLOAT16
    return dtype + SWAPPED if dtype >= 0 and cnp.PyArray_ISBYTESWAPPED(array) else dtype


@cfunc
@exceptval(-1)
def read_array(array: cnp.ndarray, view: pointer[View]) -> cython.int:
    view.data, view.ndim = cnp.PyArray_BYTES(array), cnp.PyArray_NDIM(array)
    view.shape = cast(pointer[int64_t], cnp.PyArray_DIMS(array))
    view.strides, view.unit = cast(pointer[int64_t], cnp.PyArray_STRIDES(array)), 1
    view.dtype = dtype_of_array(array)
    return view.dtype >= 0


@cfunc
@exceptval(-1)
def read_tensor(tensor: Any, view: pointer[View], is_plain: bint) -> cython.int:
    """`is_plain` says that Python has already looked at it."""
    if tensors is None or type(tensor) not in tensors.types:
        return False
    if not is_plain and (tensor.is_neg() or (tensor.requires_grad and tensors.records_gradients())):
        return False
    own = declare(DLTensor)
    if tensors.exchange.view(cast(cython.p_void, tensor), address(own)):
        PyErr_Clear()
        return False
    data = own.data + own.byte_offset
    view[0] = View(
        data, dtype_of_tensor(address(own)), own.ndim, own.shape, own.strides, own.bits // 8
    )
    if view.dtype < 0 or own.device != 1 or own.ndim > MOST_AXES:
        return False
    if is_plain:
        return True
    if own.bits == 8 and tensor.dtype is not tensors.dtypes[view.dtype]:  # It may have fewer bits.
        return False
    offset: int64_t = tensor.storage_offset()
    return cast(int64_t, data) != offset * view.unit  # Else its storage has no memory.


@cfunc
@exceptval(-1)
def read(value: object, view: pointer[View], is_plain: bint) -> cython.int:
    """Returns whether it could."""
    if is_array(value):
        return read_array(cast(cnp.ndarray, value), view)
    if value is None:
        view.dtype, view.data = NO_DATA, NULL
        return True
    return read_tensor(value, view, is_plain)


@cfunc
@exceptval(-1)
def only_needs_gradient(x: Any, parameters: tuple[Any, ...]) -> cython.int:
    """Whether these are ordinary tensors in an eager call, and one of them needs a gradient."""
    if tensors is None or type(x) not in tensors.types or not tensors.records_gradients():
        return False
    is_needed: bint = x.requires_grad
    for each in parameters:
        if each is not None and type(each) not in tensors.types:
            return False
        is_needed = is_needed or (each is not None and each.requires_grad)
    return is_needed and bool(x.is_floating_point()) and not tensors.is_watched()


@cfunc
def is_writable(value: object) -> bint:
    return not is_array(value) or cnp.PyArray_ISWRITEABLE(cast(cnp.ndarray, value))


@cfunc
@exceptval(-1, check=True)
def integer_axis(axis: Any, whole: object) -> int64_t:
    if type(axis) is int:
        return axis
    if isinstance(axis, bool | np.bool_) or not hasattr(axis, "__index__"):
        raise TypeError(f"an axis must be None, an int or a tuple of ints, not {whole!r}")
    return index(axis)


@cfunc
@exceptval(-1)
def read_axes(call: pointer[Call], axis: Any, option: Any) -> cython.int:
    call.axis_is_tuple, call.whole_shape = isinstance(axis, tuple), NULL
    call.axis_count = len(axis) if call.axis_is_tuple else -1 if axis is None else 1
    if call.axis_count > MOST_AXES:
        raise ValueError(f"axis has {call.axis_count} entries, more than any array has dimensions")
    for place in range(call.axis_count):
        call.axes[place] = integer_axis(axis[place] if call.axis_is_tuple else axis, axis)
    if call.form == GROUPS:
        if not hasattr(option, "__index__"):
            raise TypeError(f"num_groups must be an int, not {option!r}")
        call.option = index(option)
    else:
        call.option = 1 if option else 0
    return 0


@cfunc
@exceptval(-1)
def read_scalars(
    call: pointer[Call], signature: pointer[Signature], op: Any, scalars: tuple[Any, ...]
) -> cython.int:
    call.scalars[0] = 0
    for place in range(signature.scalars):
        value = scalars[place]
        is_number: bint = type(value) is int or type(value) is float
        if is_number:
            call.scalars[place] = value
        if not (is_number and call.scalars[place] >= signature.lowest[place]):
            call.scalars[place] = op.checked(scalars)[place]
    return 0
