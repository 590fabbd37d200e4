"""What a library checks before its first kernel runs: its own file, and the CPU."""

import cython
from cython import address, bint, cast, cfunc, declare, nogil, pointer
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdio import fclose, fopen, fread
from cython.cimports.tvm_reduce.runtime.exports.structs import Contents, Dl_info, Finder, dladdr
from cython.cimports.tvm_reduce.runtime.planner.structs import Plan

if not cython.compiled:
    from ..planner.memory import refuse
    from ..planner.messages import say, say_of


@cfunc
@nogil
def is_damaged(path: cython.p_const_char) -> bint:
    """store/seals.py says how a file is sealed. One that is gone by now cannot be judged."""
    file, words = fopen(path, "rbe"), declare(uint64_t[4096])
    if not file:
        return False
    total: uint64_t = 0
    while count := fread(words, 8, 4096, file):
        total += 8 * count
        for word in words[:count]:
            total += word
    fclose(file)
    return total != 0


@cfunc
@nogil
def check_file(plan: pointer[Plan], contents: pointer[Contents]) -> cython.void:
    found = declare(Dl_info)
    if dladdr(contents, address(found)) and is_damaged(found.dli_fname):
        say(plan.call, "this library is damaged, or was changed after it was built: ")
        say(plan.call, found.dli_fname)
        refuse(plan, "RuntimeError")


@cfunc
@nogil
def check_cpu(plan: pointer[Plan], contents: pointer[Contents]) -> cython.void:
    if flag := cast(Finder, contents.lacking)():
        say_of(plan.call, "this library was built for ", contents.target)
        say_of(plan.call, ", and needs ", flag)
        say(plan.call, ", which this CPU lacks")
        refuse(plan, "RuntimeError")
