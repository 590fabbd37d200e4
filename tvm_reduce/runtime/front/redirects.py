"""Python functions whose calls go to compiled twins.

torch.compile, `inspect` and editors can look into a Python function, but not into a compiled one.
"""

from typing import Any

from cython import cast, cfunc, declare, pointer, size_t
from cython.cimports.cpython.object import PyObject
from cython.cimports.tvm_reduce.runtime.front.system import (
    Caller,
    PyFunction_SetVectorcall,
    PyFunctionObject,
    PyInterpreterState_Get,
    PyObject_Vectorcall,
    PyVectorcall_Function,
    _PyEval_EvalFrameDefault,
    _PyInterpreterState_GetEvalFrameFunc,
    vectorcallfunc,
)

twins = declare(dict, {})
call_body = declare(Caller)


@cfunc
def call_twin(
    function: object, arguments: pointer[pointer[PyObject]], count: size_t, names: pointer[PyObject]
) -> object:
    # torch.compile hooks the running of frames, and has to see this one.
    if _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault:
        return call_body(function, arguments, count, names)
    return PyObject_Vectorcall(twins[function], arguments, count, names)


def redirect(function: Any, twin: Any) -> None:
    global call_body
    if not twins:
        call_body = cast(Caller, PyVectorcall_Function(function))
    twins[function] = twin
    PyFunction_SetVectorcall(
        cast(pointer[PyFunctionObject], function), cast(vectorcallfunc, call_twin)
    )
