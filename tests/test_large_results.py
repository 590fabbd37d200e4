"""Results of 32 MiB or more take the pages of earlier ones, and stay ordinary arrays."""

import numpy as np
import torch

import tvm_reduce as tr

ROW = 1021


def counted(rows, scale):
    """Each row counts up, from a start of its own."""
    x = np.add.outer(*(np.arange(size, dtype="float32") for size in (rows, ROW)))
    return x, lambda x: tr.affine_channel(x, *(np.full(ROW, scale, "float32") for _ in range(2)))


def test_results_are_right_as_sizes_change_and_others_stay_alive():
    alive = []
    for scale, rows in enumerate((9000, 9001, 20_000, 8300, 70_000, 9000, 30_000), 1):
        x, mapped = counted(rows, scale)
        np.testing.assert_array_equal(mapped(x)[::7], (x[::7] + 1) * scale)
        alive = [*alive[-1:], (mapped(x), (x + 1) * scale)]
        assert all(np.array_equal(*pair) for pair in alive)


def test_an_array_owns_its_data_and_can_be_resized():
    x, mapped = counted(9000, 1)
    result = mapped(x)
    assert result.flags.owndata and result.base is None
    for rows in (12_000, 3):
        result.resize((rows, ROW), refcheck=False)
        assert np.array_equal(result[:9000], x[:rows] + 1) and not result[9000:].any()
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_a_tensor_can_be_resized():
    x, mapped = counted(9000, 1)
    result = mapped(torch.from_numpy(x))
    result.untyped_storage().resize_(2 * x.nbytes)
    assert np.array_equal(result.numpy(), x + 1)


def test_what_was_set_on_a_result_s_pages_does_not_pass_to_the_next(python):
    code = """
        import ctypes, mmap, os
        libc, x = ctypes.CDLL(None), np.ones((8192, 1024), "float32")
        result = tr.softmax(x)
        pages = ctypes.c_void_p(result.ctypes.data), ctypes.c_size_t(result.nbytes)
        assert not libc.madvise(*pages, mmap.MADV_DONTFORK) | libc.mprotect(*pages, mmap.PROT_READ)
        del result
        result = tr.softmax(x)
        if not (child := os.fork()):
            os._exit(int(result[-1, -1] * 1024))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert python(code) == "1"


def test_pages_are_reused_within_the_bound_and_can_be_taken_back(python):
    code = """
        import re, resource
        def mebibytes(name):
            sizes = open("/proc/self/smaps_rollup").read()
            return int(re.search(name + ": +([0-9]+)", sizes)[1]) >> 10
        x = np.ones((12_000, 1024), "float32")
        tr.softmax(x)
        before, faults = mebibytes("Rss"), resource.getrusage(0).ru_minflt
        for _ in range(10):
            tr.softmax(x)
        print(resource.getrusage(0).ru_minflt - faults)
        [tr.softmax(x[: 12_000 - rows]) for rows in range(12)]
        print(mebibytes("Rss") - before, mebibytes("LazyFree"))
    """
    faults, grown, spare = map(int, python(code).split())
    assert faults < 100 and grown < 256 - 40 and 200 < spare <= 256
