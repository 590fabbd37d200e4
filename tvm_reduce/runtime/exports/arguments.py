"""Read the arguments of an exported function."""

import cython
from cython import NULL, address, bint, cast, cfunc, nogil, pointer
from cython.cimports.libc.math import NAN
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import strcmp
from cython.cimports.tvm_reduce.runtime.exports.structs import (
    ARRAY,
    ARRAY_OBJECT,
    AXIS,
    DLTENSOR_ARGUMENT,
    GROUP_COUNT,
    HEADER_BYTES,
    MOST_WORDS,
    SHAPE_OBJECT,
    SHORT_TEXT_ARGUMENT,
    TENSOR_OBJECT,
    TEXT_ARGUMENT,
    TEXT_OBJECT,
    TRUTH_ARGUMENT,
    Choice,
    Function,
    Sequence,
    Tables,
)
from cython.cimports.tvm_reduce.runtime.planner.structs import (
    ALONG,
    INTEGER_ARGUMENT,
    MOST_AXES,
    NO_DATA,
    NONE_ARGUMENT,
    REAL_ARGUMENT,
    Argument,
    DLTensor,
    Plan,
    View,
)

if not cython.compiled:
    from ..planner.binding import working_dtype
    from ..planner.memory import refuse, take_numbers
    from ..planner.messages import say, say_dtype, say_of
    from ..planner.numbers import dtype_of_tensor, first_bits, has


@cfunc
@nogil
def reject(
    plan: pointer[Plan],
    name: cython.p_const_char,
    cause: cython.p_const_char,
    error: cython.p_const_char,
) -> cython.void:
    say_of(plan.call, name, cause)
    refuse(plan, error)


@cfunc
@nogil
def content_of(argument: pointer[Argument]) -> cython.p_void:
    return cast(cython.p_char, argument.value.pointer) + HEADER_BYTES


@cfunc
@nogil
def compact_strides(plan: pointer[Plan], tensor: pointer[DLTensor]) -> pointer[int64_t]:
    strides = take_numbers(plan, tensor.ndim)
    for dim in range(tensor.ndim - 1, -1, -1):
        strides[dim] = strides[dim + 1] * tensor.shape[dim + 1] if dim + 1 < tensor.ndim else 1
    return strides


@cfunc
@nogil
def view_of(plan: pointer[Plan], argument: pointer[Argument], name: cython.p_const_char) -> View:
    tensor = cast(pointer[DLTensor], argument.value.pointer)
    if argument.kind == TENSOR_OBJECT:
        tensor = cast(pointer[DLTensor], content_of(argument))
    elif argument.kind != DLTENSOR_ARGUMENT:
        reject(plan, name, " must be a tensor", "TypeError")
    if tensor.device != 1:
        reject(plan, name, " is not in CPU memory", "ValueError")
    if dtype_of_tensor(tensor) < 0:
        reject(plan, name, " must have a dtype of real floats, integers or bool", "TypeError")
    is_valid: bint = 0 <= tensor.ndim <= MOST_AXES
    is_empty: bint = False
    for dim in range(tensor.ndim if is_valid else 0):
        is_valid &= tensor.shape[dim] >= 0
        is_empty |= tensor.shape[dim] == 0
    if not is_valid or not (tensor.data or is_empty):
        reject(plan, name, " has no valid shape, or no data", "ValueError")
    strides = tensor.strides if tensor.strides else compact_strides(plan, tensor)
    data = tensor.data + tensor.byte_offset
    return View(data, dtype_of_tensor(tensor), tensor.ndim, tensor.shape, strides, tensor.bits // 8)


@cfunc
@nogil
def integer_of(
    plan: pointer[Plan], argument: pointer[Argument], name: cython.p_const_char
) -> int64_t:
    if argument.kind != INTEGER_ARGUMENT:
        reject(plan, name, " must hold only ints", "TypeError")
    return argument.value.integer


@cfunc
@nogil
def number_of(
    plan: pointer[Plan], argument: pointer[Argument], name: cython.p_const_char
) -> cython.double:
    if argument.kind in (INTEGER_ARGUMENT, TRUTH_ARGUMENT):
        return argument.value.integer
    if argument.kind != REAL_ARGUMENT:
        reject(plan, name, " must be a real number", "TypeError")
    return argument.value.real


@cfunc
@nogil
def read_axis(
    plan: pointer[Plan], argument: pointer[Argument], name: cython.p_const_char
) -> cython.void:
    call = plan.call
    call.axis_is_tuple = argument.kind in (ARRAY_OBJECT, SHAPE_OBJECT)
    if not call.axis_is_tuple:
        call.axis_count = -1 if argument.kind == NONE_ARGUMENT else 1
        call.axes[0] = 0 if argument.kind == NONE_ARGUMENT else integer_of(plan, argument, name)
        return
    axes = cast(pointer[Sequence], content_of(argument))
    if axes.count > MOST_AXES:
        reject(plan, name, " has more entries than any array has dimensions", "ValueError")
    call.axis_count = axes.count
    for place in range(call.axis_count):
        if argument.kind == SHAPE_OBJECT:
            call.axes[place] = cast(pointer[int64_t], axes.items)[place]
        else:
            call.axes[place] = integer_of(plan, cast(pointer[Argument], axes.items) + place, name)


@cfunc
@nogil
def text_of(argument: pointer[Argument]) -> cython.p_const_char:
    if argument.kind == SHORT_TEXT_ARGUMENT:
        return cast(cython.p_char, address(argument.value))
    if argument.kind == TEXT_OBJECT:
        return cast(cython.p_char, cast(pointer[Sequence], content_of(argument)).items)
    return cast(cython.p_char, argument.value.pointer) if argument.kind == TEXT_ARGUMENT else NULL


@cfunc
@nogil
def choose(
    plan: pointer[Plan], function: pointer[Function], arguments: pointer[Argument]
) -> pointer[Choice]:
    if function.deciding < 0:
        return function.choices
    argument, name = arguments + function.deciding, function.parameters[function.deciding].name
    text = text_of(argument) if function.words[0][0] else NULL
    value = NAN if text else number_of(plan, argument, name)
    for word in range(MOST_WORDS if text else 0):
        value = value if strcmp(text, function.words[word]) else word
    for choice in range(function.choice_count):
        if function.choices[choice].low <= value <= function.choices[choice].high:
            return function.choices + choice
    reject(plan, name, " has a value that means nothing here", "ValueError")
    return NULL


@cfunc
@nogil
def tables_for(plan: pointer[Plan], choice: pointer[Choice], dtype: cython.int) -> pointer[Tables]:
    if not choice.routines[dtype]:
        say(plan.call, "this library was not built for this call in ")
        say_dtype(plan.call, dtype)
        refuse(plan, "TypeError")
    return cast(pointer[Tables], choice.routines[dtype])


@cfunc
@nogil
def read_scalar(
    plan: pointer[Plan],
    tables: pointer[Tables],
    place: cython.int,
    argument: pointer[Argument],
    name: cython.p_const_char,
) -> cython.void:
    if has(tables.signature.integer_scalars, place):
        integer_of(plan, argument, name)
    plan.call.scalars[place] = number_of(plan, argument, name)
    if not plan.call.scalars[place] >= tables.signature.lowest[place]:
        reject(plan, name, " is NaN, or out of range", "ValueError")


@cfunc
@nogil
def read_function_call(
    plan: pointer[Plan],
    function: pointer[Function],
    arguments: pointer[Argument],
    count: cython.int,
) -> pointer[Tables]:
    """Fill the plan's call, and return the routine for it."""
    if count != function.count:
        reject(plan, "the arguments must be those of ", function.usage, "TypeError")
    call, choice = plan.call, choose(plan, function, arguments)
    call.views[0] = view_of(plan, arguments, function.parameters[0].name)
    tables = tables_for(plan, choice, call.views[0].dtype)
    inputs = tables.signature.inputs
    call.form, call.whole_shape, call.scalars[0], call.is_allocated = function.form, NULL, 0, True
    for at in range(1, count):
        argument, parameter, place = arguments + at, function.parameters + at, choice.places[at]
        if parameter.kind == ARRAY and argument.kind == NONE_ARGUMENT and place < inputs:
            call.views[place].dtype = NO_DATA
        elif parameter.kind == ARRAY:
            call.views[place] = view_of(plan, argument, parameter.name)
        elif parameter.kind == AXIS:
            read_axis(plan, argument, parameter.name)
        elif parameter.kind == GROUP_COUNT:
            call.option = integer_of(plan, argument, parameter.name)
        elif place >= 0:
            read_scalar(plan, tables, place, argument, parameter.name)
    if call.form == ALONG:  # The result's own shape says whether it keeps the reduced axes.
        call.option = call.views[inputs].ndim == call.views[0].ndim
    call.given = first_bits(tables.signature.results) << inputs
    dtype = call.views[0].dtype
    for result in range(inputs, inputs + tables.signature.results):
        operand = tables.signature.operands[result]
        if not operand.replaces:
            own = working_dtype(call.views[0].dtype, operand, call.views[result].dtype)
            dtype = max(dtype, own)
    return tables_for(plan, choice, dtype)
