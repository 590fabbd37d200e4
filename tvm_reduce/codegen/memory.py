"""How vectors move between registers and the caller's arrays: masked, prefetched or streamed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ..cpu import Cpu
from ..dtypes import ITEMSIZE
from . import tails
from .expressions import COPY, EFFECT, Expr, followed_by
from .nest import CACHE_LINE, Buffer, Stmt, address_of
from .stages import PART

_LLVM_TYPES = {"float16": "half", "float32": "float", "float64": "double"}


class Prefetch(NamedTuple):
    """Goes with each load of the leading array, `ahead` elements further on in `array`."""

    array: str
    ahead: Expr
    locality: int  # 3 is the first-level cache, 2 the second
    write: bool = False


def _llvm_vector(dtype: str, lanes: int) -> str:
    return f"<{lanes} x {_LLVM_TYPES.get(dtype, f'i{8 * ITEMSIZE[dtype]}')}>"


def lane_mask(valid: Expr, lanes: int) -> Expr:
    lane = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
    return lane < tirx.Broadcast(tirx.Cast("int32", valid), lanes)


def _fenced(loaded: Expr, size: int) -> Expr:
    """Keep a masked load of `size` bytes an instruction of its own, at no cost.

    With AVX-512, LLVM may fold it into arithmetic under the same mask, and later unfold it
    without the mask.
    """
    floats = tirx.reinterpret(f"float32x{size // 4}", loaded)
    fence = tirx.call_llvm_pure_intrin(floats.ty, "llvm.arithmetic.fence", floats)
    return tirx.reinterpret(loaded.ty, fence)


@dataclass
class Memory:
    """The caller's arrays. Only a mask keeps a vector from reaching past their ends."""

    cpu: Cpu
    lead: str
    arrays: dict[str, Buffer] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    """LLVM functions, inlined later, for what TVM cannot express."""

    def _name_of(self, buffer: Buffer) -> str | None:
        return next((name for name, own in self.arrays.items() if own.same_as(buffer)), None)

    def _tail(self, way: Callable[..., str], buffer: Buffer, ramp: Expr, valid: Expr) -> list[Expr]:
        """The name and the first arguments of a function from tails.py."""
        dtype, lanes = str(buffer.ty.dtype), int(ramp.lanes)
        name = f"{way.__name__}_{dtype}x{lanes}"
        self.helpers[name] = way(name, _llvm_vector(dtype, lanes), ITEMSIZE[dtype], lanes)
        return [name, address_of(buffer, ramp.base), tirx.Cast("int64", valid)]

    def load(self, buffer: Buffer, ramp: Expr, valid: Expr | None) -> Expr:
        if valid is None:
            return buffer[ramp]
        lanes, itemsize = int(ramp.lanes), ITEMSIZE[str(buffer.ty.dtype)]
        vector = f"{buffer.ty.dtype}x{lanes}"
        if not self.cpu.masks_loads_of(itemsize):
            return tirx.call_extern(vector, *self._tail(tails.loading, buffer, ramp, valid))
        loaded = tirx.op.masked_load(vector, buffer, ramp, lane_mask(valid, lanes))
        return _fenced(loaded, lanes * itemsize) if self.cpu.vector_bytes == 64 else loaded

    def _storing(self, buffer: Buffer, value: Expr, ramp: Expr, valid: Expr | None) -> Expr:
        if valid is None or self.cpu.has_masks:
            mask = lane_mask(ramp.lanes if valid is None else valid, int(ramp.lanes))
            return tirx.op.masked_store(buffer, value, ramp, mask)
        # AVX has masked stores too, but they are slow on AMD's CPUs.
        return tirx.call_extern("int32", *self._tail(tails.storing, buffer, ramp, valid), value)

    def store(self, buffer: Buffer, value: Expr, ramp: Expr, valid: Expr | None) -> Stmt:
        if valid is None:
            return tirx.BufferStore(buffer, value, [ramp])
        return tirx.Evaluate(self._storing(buffer, value, ramp, valid))

    def stream(self, buffer: Buffer, value: Expr, ramp: Expr) -> Stmt:
        """A store that bypasses the cache. The address must start a cache line."""
        dtype, lanes = str(buffer.ty.dtype), int(ramp.lanes)
        name, vector = f"stream_{dtype}x{lanes}", _llvm_vector(dtype, lanes)
        alignment = min(CACHE_LINE, lanes * ITEMSIZE[dtype])
        self.helpers[name] = f"""define i32 @{name}(i64 %address, {vector} %value) {{
            %to = inttoptr i64 %address to ptr
            store {vector} %value, ptr %to, align {alignment}, !nontemporal !{{i32 1}}
            ret i32 0 }}"""
        return tirx.Evaluate(tirx.call_extern("int32", name, address_of(buffer, ramp.base), value))

    def touch(self, prefetch: Prefetch, offset: Expr, wanted: Expr = True) -> Expr:
        """Prefetch one cache line. An address outside the array does no harm."""
        buffer, write = self.arrays[prefetch.array], int(prefetch.write)
        name = f"prefetch{prefetch.locality}{write}"
        self.helpers["llvm.prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        self.helpers[name] = f"""define i32 @{name}(i64 %address, i1 %wanted) {{
            br i1 %wanted, label %fetch, label %done
        fetch:
            %at = inttoptr i64 %address to ptr
            call void @llvm.prefetch.p0(ptr %at, i32 {write}, i32 {prefetch.locality}, i32 1)
            br label %done
        done:
            ret i32 0 }}"""
        return tirx.call_extern("int32", name, address_of(buffer, offset + prefetch.ahead), wanted)

    def access(
        self,
        stage: Stmt,
        valid: Expr | None,
        prefetches: Sequence[Prefetch] = (),
        stream: bool = False,
    ) -> Stmt:
        """Rewrite a vectorised stage to touch only `valid` lanes of the caller's arrays."""

        found: list[Stmt] = []

        def on_loop(loop: Stmt) -> Stmt:
            if not loop.loop_var.name.endswith(PART):
                return loop
            found.append(loop)
            body = self._access_part(loop.body, loop.loop_var, valid, prefetches, stream)
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

        rewritten = tvm_ffi.structural_map(stage, (tirx.For, on_loop))
        assert found, "a stage without its loop over vectors would get no masks"
        return rewritten

    def _access_part(
        self,
        body: Stmt,
        part: Expr,
        valid: Expr | None,
        prefetches: Sequence[Prefetch],
        stream: bool,
    ) -> Stmt:
        pending = list(prefetches)

        def left(ramp: Expr) -> Expr | None:
            return None if valid is None else valid - part * int(ramp.lanes)

        def on_load(load: Expr) -> Expr:
            name, ramp = self._name_of(load.source), load.indices[0]
            if name is None or not isinstance(ramp, tirx.Ramp):
                return load
            result = self.load(load.source, ramp, left(ramp))
            while name == self.lead and pending:
                prefetch = pending.pop()
                size = int(ramp.lanes) * ITEMSIZE[str(self.arrays[prefetch.array].ty.dtype)]
                wanted = tirx.truncmod(part, max(1, CACHE_LINE // size)) < 1
                touch = self.touch(prefetch, ramp.base, wanted)
                result = tirx.Let(tirx.Var(EFFECT, "int32"), touch, result)
            return result

        def on_store(store: Stmt) -> Stmt:
            if self._name_of(store.buffer) is None:
                return store
            if stream:
                return self.stream(store.buffer, store.value, store.indices[0])
            return self.store(store.buffer, store.value, store.indices[0], left(store.indices[0]))

        def on_copy(let: Expr) -> Expr:
            if let.var.name != COPY:
                return let
            target, ramp = let.value.source, let.value.indices[0]
            return followed_by(let.body, lambda own: self._storing(target, own, ramp, left(ramp)))

        body = tvm_ffi.structural_map(body, (tirx.Let, on_copy))
        return tvm_ffi.structural_map(
            body, [(tvm.ir.TensorLoad, on_load), (tirx.BufferStore, on_store)]
        )
