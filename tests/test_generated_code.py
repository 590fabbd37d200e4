"""What the compiler emits. It runs in processes of its own, as it does for users."""

import re
from pathlib import Path

import pytest

from tvm_reduce.cpu import host

ASSEMBLY = """
    import sys
    sys.modules["torch"] = None
    from tvm_reduce.codegen.library import compile_function, describe
    from tvm_reduce.ops.declare import OPS
    from tvm_reduce.ops.stages import Stage
    from tvm_reduce.schedules.patterns import scheduled
    from tvm_reduce.kernel import Kernel
    from tvm_reduce.schedules.space import PATTERN_NAMES, defaults
    for op in ("norm_p", "norm_3", "var", "log_softmax", "argmax", "nanmean", "affine_channel"):
        for pattern, dtype in zip(PATTERN_NAMES, ["float32", "float64", "bfloat16"] * 2):
            kernel = Kernel(Stage(OPS[op], dtype), pattern, length=3 * (pattern == "short_rows"))
            cpu = describe("{}")
            module = compile_function(scheduled(kernel, defaults(kernel.task), cpu), cpu)
            _, onwards = module.inspect_source("s").split("__tvm_parallel_lambda:")
            loops, _ = onwards.split(".cfi_endproc", 1)  # The entry, which launches them, follows.
            print("KERNEL", kernel.name, loops)
"""


@pytest.mark.parametrize(("target", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_loops_are_vectorised_and_call_nothing(python, target, register):
    kernels = python(ASSEMBLY.format(target)).split("KERNEL")[1:]
    assert len(kernels) == 42
    for text in kernels:
        name = text.split()[0]
        assert re.search(rf"\bv(add|max|fmadd\d+)p[sd]\s.*%{register}", text), name
        assert not re.search(r"\bcallq?\s", text), name
        assert target == "x86-64-v4" or "%zmm" not in text, name


def test_arm_loops_are_neon_and_call_nothing(python):
    kernels = python(ASSEMBLY.format("neoverse-n1")).split("KERNEL")[1:]
    assert len(kernels) == 42
    for text in kernels:
        name = text.split()[0]
        assert re.search(r"\b(fadd|fmla|fcmgt)\s+v\d+\.(4s|2d)", text), name
        assert not re.search(r"\bblr?\s|\bz\d+\.", text), name
        loops = re.findall(r"(\.LBB\w+):((?:(?!\.LBB\w+:).)*?\sb\.\w+\s+\1)\n", text, re.DOTALL)
        assert loops or "short_rows" in name, name
        for _, loop in loops:
            assert re.search(r"\b[qd]\d+|\bv\d+\.", loop), name
            assert not re.search(r"\}\[\d+\], \[", loop), name


def test_a_model_gets_only_the_extensions_that_the_cpu_shows(python):
    code = """
        from tvm.target import codegen
        from tvm_reduce.codegen.library import describe, llvm_target
        from tvm_reduce.cpu import host
        for name in ("sierraforest", "arrowlake"):
            print(describe(name).flags - describe("x86-64-v3").flags)
        print("-egpr" in llvm_target(describe("diamondrapids")).mattr)
        codegen.llvm_get_system_cpu = lambda: "generic"
        print(llvm_target(host()).mcpu == host().level)
    """
    assert python(code).splitlines() == [*["frozenset({'gfni'})"] * 2, "True", "True"]


@pytest.mark.skipif(host().level != "x86-64-v4", reason="only AVX-512 has other kernels than these")
def test_avx2_builds_are_right_too(python):
    """Each way in which they differ: tails of each item size, and `exp` with few registers."""
    code = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_layouts import test_every_layout_in_place
        from test_memory import test_arrays_that_touch_an_unreadable_page as fenced
        fenced("var", "float32"), fenced("log_softmax", "float32"), fenced("layer_norm", "float16")
        fenced("affine_channel", "float64"), fenced("argmax", "uint8")
        test_every_layout_in_place(tr.softmax)
        print(tr.explain(tr.sum, [1.0]).cpu)
    """
    assert python(code, TVM_REDUCE_TARGET="x86-64-v3") == "x86-64-v3"


@pytest.mark.full
def test_every_decision_gives_right_results(python):
    """Each candidate of each pattern at least once, on lengths that leave every kind of tail."""
    code = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from table import check, sample
        from shapes import LAYOUTS
        from test_layouts import test_every_layout_in_place
        from test_memory import fenced
        from tvm_reduce import softmax
        from tvm_reduce.store import settings
        from tvm_reduce.schedules.space import space
        for turn in range(1, 5):
            def choice(self, task, call=""):
                chosen = {{name: own[turn % len(own)] for name, own in space(task).items()}}
                return settings.Choice(chosen, "", False)
            settings.Settings.choice = choice
            settings.use(None)
            for shape, axis in LAYOUTS.values():
                for name in ("var", "layer_norm", "argmin"):
                    check(name, fenced(sample(shape), turn % 2), axis)
            test_every_layout_in_place(softmax)
        print("right")
    """
    assert python(code) == "right"
