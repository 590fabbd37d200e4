"""How vectors move between registers and the caller's arrays: masked, prefetched or streamed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ..dtypes import ITEMSIZE
from .expressions import EFFECT, Expr
from .nest import CACHE_LINE, Buffer, Stmt, address_of

_LLVM_TYPES = {"float16": "half", "float32": "float", "float64": "double"}


class Prefetch(NamedTuple):
    """Goes with each load of the leading array, `ahead` elements further on in `array`."""

    array: str
    ahead: Expr
    locality: int  # 3 is the first-level cache, 2 the second
    write: bool = False


def lane_mask(valid: Expr, lanes: int) -> Expr:
    lane = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return lane < tirx.Broadcast(tirx.Cast("int32", valid), lanes)


@dataclass
class Memory:
    """The caller's arrays. Only a mask keeps a vector from reaching past their ends."""

    arrays: dict[str, Buffer] = field(default_factory=dict)
    lead: str = "x"
    helpers: dict[str, str] = field(default_factory=dict)
    """LLVM functions, inlined later, for the two instructions that TVM cannot express."""

    def _name_of(self, buffer: Buffer) -> str | None:
        return next((name for name, own in self.arrays.items() if own.same_as(buffer)), None)

    def load(self, buffer: Buffer, ramp: Expr, valid: Expr | None) -> Expr:
        if valid is None:
            return buffer[ramp]
        lanes = int(ramp.lanes)
        return tirx.op.masked_load(f"{buffer.ty.dtype}x{lanes}", buffer, ramp, lane_mask(valid, lanes))

    def store(self, buffer: Buffer, value: Expr, ramp: Expr, valid: Expr | None) -> Stmt:
        if valid is None:
            return tirx.BufferStore(buffer, value, [ramp])
        mask = lane_mask(valid, int(ramp.lanes))
        return tirx.Evaluate(tirx.op.masked_store(buffer, value, ramp, mask))

    def _stream(self, buffer: Buffer, value: Expr, ramp: Expr) -> Stmt:
        """A store that bypasses the cache. The address must start a cache line."""
        dtype, lanes = str(buffer.ty.dtype), int(ramp.lanes)
        name = f"stream_{dtype}x{lanes}"
        vector = f"<{lanes} x {_LLVM_TYPES.get(dtype, f'i{8 * ITEMSIZE[dtype]}')}>"
        alignment = min(CACHE_LINE, lanes * ITEMSIZE[dtype])
        self.helpers[name] = f"""define i32 @{name}(i64 %address, {vector} %value) {{
            %to = inttoptr i64 %address to ptr
            store {vector} %value, ptr %to, align {alignment}, !nontemporal !{{i32 1}}
            ret i32 0 }}"""
        return tirx.Evaluate(tirx.call_extern("int32", name, address_of(buffer, ramp.base), value))

    def _prefetching(self, load: Expr, ramp: Expr, prefetch: Prefetch) -> Expr:
        buffer, name = self.arrays[prefetch.array], f"prefetch{prefetch.locality}{int(prefetch.write)}"
        self.helpers["llvm.prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        self.helpers[name] = f"""define i32 @{name}(i64 %address) {{
            %at = inttoptr i64 %address to ptr
            call void @llvm.prefetch.p0(ptr %at, i32 {int(prefetch.write)}, i32 {prefetch.locality}, i32 1)
            ret i32 0 }}"""
        for lane in range(0, int(ramp.lanes), CACHE_LINE // ITEMSIZE[str(buffer.ty.dtype)]):
            address = address_of(buffer, ramp.base + prefetch.ahead + lane)
            load = tirx.Let(tirx.Var(EFFECT, "int32"), tirx.call_extern("int32", name, address), load)
        return load

    def access(
        self,
        stage: Stmt,
        valid: Expr | None,
        prefetches: Sequence[Prefetch] = (),
        stream: bool = False,
    ) -> Stmt:
        """Rewrite a vectorised stage to touch only `valid` lanes of the caller's arrays."""
        seen: list[Expr] = []

        def on_load(load: Expr) -> Expr:
            name, ramp = self._name_of(load.source), load.indices[0]
            if name is None or not isinstance(ramp, tirx.Ramp):
                return load
            result = self.load(load.source, ramp, valid)
            if name == self.lead and not any(tvm_ffi.structural_equal(load, each) for each in seen):
                seen.append(load)
                for prefetch in prefetches:
                    result = self._prefetching(result, ramp, prefetch)
            return result

        def on_store(store: Stmt) -> Stmt:
            if self._name_of(store.buffer) is None:
                return store
            if stream:
                return self._stream(store.buffer, store.value, store.indices[0])
            return self.store(store.buffer, store.value, store.indices[0], valid)

        return tvm_ffi.structural_map(
            stage, [(tvm.ir.TensorLoad, on_load), (tirx.BufferStore, on_store)]
        )
