"""A NumPy allocator that reuses the pages of large freed results.

malloc gives such blocks straight back to the system, and faulting in new pages takes as long as the
kernel that fills them. Spare pages are marked, so that the system can still take them when it needs
to. NumPy holds the GIL while it allocates and frees.
"""

from typing import Any

import cython
from cython import NULL, address, cast, cfunc, declare, p_char, p_void, pointer, size_t
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.pycapsule import PyCapsule_New
from cython.cimports.libc.string import strcpy
from cython.cimports.posix.mman import (
    MADV_DOFORK,
    MADV_FREE,
    MADV_HUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    mprotect,
    munmap,
)
from cython.cimports.tvm_reduce.runtime.front.numpy_api import (
    PyDataMem_DefaultHandler,
    PyDataMem_GetHandler,
    PyDataMem_Handler,
    PyDataMem_SetHandler,
)
from cython.cimports.tvm_reduce.runtime.front.system import MREMAP_FIXED, MREMAP_MAYMOVE, mremap
from cython.cimports.tvm_reduce.runtime.planner.structs import FEWEST_REUSED_BYTES
from numpy._core import multiarray

MOST_SPARE_BYTES = declare(size_t, 256 << 20)
HUGE_PAGE_BYTES = declare(size_t, 2 << 20)
# A mapping starts with its size. Large inputs start just after a page does, and loads would wait
# for stores that run a little ahead of them in their own pages.
SIZE_BYTES = declare(size_t, 4096)
# Oldest first. The sizes are kept here, as the system may replace spare pages with zeros.
spare_starts = declare(p_char[8])  # No more fit, as none is under FEWEST_REUSED_BYTES.
spare_sizes = declare(size_t[8])
spare_count = declare(cython.int, 0)
spare_total = declare(size_t, 0)
wants_huge_pages = declare(cython.bint, True)


@cfunc
def block_in(start: p_void, size: size_t) -> p_void:
    if start == MAP_FAILED:
        return NULL
    cast(pointer[size_t], start)[0] = size
    return cast(p_char, start) + SIZE_BYTES


@cfunc
def forget_spare(place: cython.int) -> cython.void:
    global spare_count, spare_total
    spare_count, spare_total = spare_count - 1, spare_total - spare_sizes[place]
    for later in range(place, spare_count):
        spare_starts[later], spare_sizes[later] = spare_starts[later + 1], spare_sizes[later + 1]


@cfunc
def aligned_mapping(size: size_t) -> p_void:
    """It starts a huge page, so that none is split if the pages move to another such mapping."""
    spacious, flags = size + HUGE_PAGE_BYTES, MAP_PRIVATE | MAP_ANONYMOUS
    found = mmap(NULL, spacious, PROT_READ | PROT_WRITE, flags, -1, 0)
    if found == MAP_FAILED:
        return found
    skipped = -cast(size_t, found) % HUGE_PAGE_BYTES
    if skipped:
        munmap(found, skipped)
    return mremap(cast(p_char, found) + skipped, spacious - skipped, size, 0)


@cfunc
def fresh_block(context: p_void, count: size_t, itemsize: size_t) -> p_void:
    size = count * itemsize + SIZE_BYTES
    start = aligned_mapping(size)
    if start != MAP_FAILED and wants_huge_pages:
        madvise(start, size, MADV_HUGEPAGE)
    return block_in(start, size)


@cfunc
def refitted(start: p_void, old_size: size_t, size: size_t) -> p_void:
    """Only whole huge pages are kept, or changing sizes would break up one after another."""
    whole = min(old_size, size) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
    munmap(cast(p_char, start) + whole, old_size - whole)
    moved = target = aligned_mapping(size)
    if target != MAP_FAILED:
        moved = mremap(start, whole, size, MREMAP_MAYMOVE | MREMAP_FIXED, target)
    if moved != MAP_FAILED:
        return moved
    munmap(start, whole)  # Its user may have advised on a part, which splits a mapping.
    return MAP_FAILED


@cfunc
def gap_to_spare(place: cython.int, size: size_t) -> size_t:
    return max(size, spare_sizes[place]) - min(size, spare_sizes[place])


@cfunc
def reused_block(context: p_void, wanted: size_t) -> p_void:
    """The spare one that is nearest in size, cut or grown to fit."""
    if not spare_count:
        return fresh_block(context, wanted, 1)
    size, best = wanted + SIZE_BYTES, 0
    for place in range(spare_count):
        if gap_to_spare(place, size) <= gap_to_spare(best, size):
            best = place
    start = cast(p_void, spare_starts[best])
    if size != spare_sizes[best]:
        start = refitted(start, spare_sizes[best], size)
    forget_spare(best)
    return fresh_block(context, wanted, 1) if start == MAP_FAILED else block_in(start, size)


@cfunc
def resized_block(context: p_void, block: p_void, wanted: size_t) -> p_void:
    start, size = cast(p_char, block) - SIZE_BYTES, wanted + SIZE_BYTES
    return block_in(mremap(start, cast(pointer[size_t], start)[0], size, MREMAP_MAYMOVE), size)


@cfunc
def make_spare(start: p_void, size: size_t) -> cython.bint:
    """What its last user has set, as a GPU's driver may, must not pass to the next."""
    failed = mprotect(start, size, PROT_READ | PROT_WRITE) or madvise(start, size, MADV_DOFORK)
    return not (failed or madvise(start, size, MADV_FREE))


@cfunc
def free_block(context: p_void, block: p_void, _: size_t) -> cython.void:
    global spare_count, spare_total
    start = cast(p_char, block) - SIZE_BYTES
    size = cast(pointer[size_t], start)[0]
    kept = min(size, MOST_SPARE_BYTES)
    if size < FEWEST_REUSED_BYTES or not make_spare(start, kept):
        munmap(start, size)
        return
    if size > kept:
        munmap(start + kept, size - kept)
    while spare_total + kept > MOST_SPARE_BYTES:
        munmap(spare_starts[0], spare_sizes[0])
        forget_spare(0)
    spare_starts[spare_count], spare_sizes[spare_count] = start, kept
    spare_count, spare_total = spare_count + 1, spare_total + kept


handler = declare(PyDataMem_Handler)
strcpy(handler.name, "tvm_reduce")
handler.version = 1
handler.allocator.malloc, handler.allocator.calloc = reused_block, fresh_block
handler.allocator.realloc, handler.allocator.free = resized_block, free_block
reusing = declare(object, PyCapsule_New(address(handler), "mem_handler", NULL))


@cfunc
def start_reusing() -> Any:
    """Returns the allocator to go back to. One that the user has chosen stays."""
    global wants_huge_pages
    wants_huge_pages, current = multiarray._get_madvise_hugepage(), PyDataMem_GetHandler()
    is_default = cast(pointer[PyObject], current) == PyDataMem_DefaultHandler
    return PyDataMem_SetHandler(reusing if is_default else current)
