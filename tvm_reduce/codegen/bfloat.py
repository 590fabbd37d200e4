"""Round to bfloat16 with the CPU's own instruction, where it has one."""

import tvm_ffi
from tvm import tirx

from .expressions import ROUNDED, Expr, anywhere
from .nest import Stmt

_SUBNORMAL = 0x20
_HELPER = """declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define <16 x i16> @to_bfloat16(<16 x float> %wide) {
    %narrow = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %wide)
    %bits = bitcast <16 x bfloat> %narrow to <16 x i16>
    ret <16 x i16> %bits }"""


def with_native_rounding(body: Stmt, helpers: dict[str, str]) -> Stmt:
    """The instruction flushes subnormal numbers, so a vector with one keeps to the formula."""

    def on_marker(let: Expr) -> Expr:
        if let.var.name != ROUNDED or str(let.value.ty.dtype) != "int32x16":
            return let
        helpers["to_bfloat16"] = _HELPER
        wide = tirx.reinterpret("float32x16", let.value)
        subnormal = tirx.call_llvm_pure_intrin(
            "boolx16", "llvm.x86.avx512.fpclass.ps.512", wide, tirx.const(_SUBNORMAL, "int32")
        )
        native = tirx.call_extern("uint16x16", "to_bfloat16", wide)
        return tirx.if_then_else(anywhere(subnormal), let.body, native)

    return tvm_ffi.structural_map(body, (tirx.Let, on_marker))
