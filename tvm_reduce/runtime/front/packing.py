"""The bytes of the planner's structs, for an exported library."""

from typing import Any

import cython
from cython import address, cast, cfunc, declare, sizeof
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.tvm_reduce.runtime.exports.structs import Contents, Function
from cython.cimports.tvm_reduce.runtime.planner.structs import Signature, Stage


@cfunc
def bytes_at(start: cython.p_void, size: cython.size_t) -> bytes:
    return PyBytes_FromStringAndSize(cast(cython.p_char, start), size)


def packed_routine(signature_fields: Any, stage_fields: Any) -> bytes:
    signature, stage = declare(Signature, signature_fields), declare(Stage)
    packed = bytes_at(address(signature), sizeof(Signature))
    for fields in stage_fields:
        stage = fields
        packed += bytes_at(address(stage), sizeof(Stage))
    return packed


def packed_function(fields: Any) -> bytes:
    function = declare(Function, fields)
    return bytes_at(address(function), sizeof(Function))


def packed_contents(fields: Any) -> bytes:
    contents = declare(Contents, fields)
    return bytes_at(address(contents), sizeof(Contents))
