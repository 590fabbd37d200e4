"""The text of an error, which C callers get too."""

import cython
from cython import cfunc, nogil, pointer
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.string import strlen
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    BFLOAT16,
    BOOL,
    DTYPES,
    INT8,
    MESSAGE_BYTES,
    Call,
)

if not cython.compiled:
    from .numbers import itemsize_of


@cfunc
@nogil
def say(call: pointer[Call], text: cython.p_const_char) -> cython.void:
    end = strlen(call.message)
    snprintf(call.message + end, MESSAGE_BYTES - end, "%s", text)


@cfunc
@nogil
def say_of(
    call: pointer[Call], name: cython.p_const_char, text: cython.p_const_char
) -> cython.void:
    say(call, name)
    say(call, text)


@cfunc
@nogil
def say_number(call: pointer[Call], number: int64_t, text: cython.p_const_char) -> cython.void:
    end = strlen(call.message)
    snprintf(call.message + end, MESSAGE_BYTES - end, "%ld%s", number, text)


@cfunc
@nogil
def say_shape(call: pointer[Call], shape: pointer[int64_t], ndim: cython.int) -> cython.void:
    say(call, "(")
    for dim in range(ndim):
        say_number(call, shape[dim], "")
        if dim + 1 < ndim:
            say(call, ", ")
    if ndim == 1:
        say(call, ",")
    say(call, ")")


@cfunc
@nogil
def say_dtype(call: pointer[Call], dtype: cython.int) -> cython.void:
    dtype %= DTYPES
    if dtype == BOOL:
        say(call, "bool")
        return
    if dtype == BFLOAT16:
        say(call, "bfloat")
    elif dtype > BFLOAT16:
        say(call, "float")
    elif dtype >= INT8:
        say(call, "int")
    else:
        say(call, "uint")
    say_number(call, 8 * itemsize_of(dtype), "")
