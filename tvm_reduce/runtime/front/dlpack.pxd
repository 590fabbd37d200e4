from libc.stdint cimport uint32_t
from tvm_reduce.runtime.planner.structs cimport DLTensor

# DLPack's table of C functions, which a tensor type offers in `__dlpack_c_exchange_api__`.
cdef struct Exchange:
    uint32_t major, minor
    void* previous
    void* unused[3]
    int (*view)(void*, DLTensor*) noexcept
