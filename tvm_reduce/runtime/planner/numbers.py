"""Small sums on sizes, bit masks and dtypes."""

import cython
from cython import bint, cast, cfunc, nogil
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    BFLOAT16,
    BOOL,
    DTYPES,
    FLOAT64,
    INT8,
    UINT8,
    DLTensor,
)


@cfunc
@nogil
def ceil_div(number: int64_t, divisor: int64_t) -> int64_t:
    return (number + divisor - 1) // divisor


@cfunc
@nogil
def round_up(number: int64_t, multiple: int64_t) -> int64_t:
    return ceil_div(number, multiple) * multiple


@cfunc
@nogil
def gcd(first: int64_t, second: int64_t) -> int64_t:
    return gcd(second, first % second) if second else first


@cfunc
@nogil
def bit(number: cython.int) -> uint64_t:
    return cast(uint64_t, 1) << number


@cfunc
@nogil
def first_bits(count: cython.int) -> uint64_t:
    return bit(count) - 1 if count < 64 else ~cast(uint64_t, 0)


@cfunc
@nogil
def has(mask: uint64_t, number: cython.int) -> bint:
    return mask >> number & 1


@cfunc
@nogil
def count_bits(mask: uint64_t) -> cython.int:
    return 1 + count_bits(mask & (mask - 1)) if mask else 0


@cfunc
@nogil
def log_itemsize(dtype: cython.int) -> cython.int:
    return 1 if dtype % DTYPES == BFLOAT16 else dtype & 3


@cfunc
@nogil
def itemsize_of(dtype: cython.int) -> int64_t:
    return 1 << log_itemsize(dtype)


@cfunc
@nogil
def is_float(dtype: cython.int) -> bint:
    return dtype % DTYPES >= BFLOAT16


@cfunc
@nogil
def dtype_of_tensor(tensor: cython.pointer[DLTensor]) -> cython.int:
    """-1 for a type that no kernel reads. The codes are DLPack's."""
    log_size = count_bits(tensor.bits // 8 - 1)
    if tensor.lanes != 1 or log_size > 3 or tensor.bits != 8 << log_size:
        return -1
    if tensor.code <= 1:
        return (UINT8 if tensor.code else INT8) + log_size
    if tensor.code == 2 and log_size:
        return FLOAT64 - 3 + log_size
    if tensor.code == 4 and log_size == 1:
        return BFLOAT16
    return BOOL if tensor.code == 6 and not log_size else -1
