"""Load or store the first lanes of a vector, on CPUs without masks, and touch nothing beyond.

LLVM would test and move each lane. Here, each bit of the count moves one piece: of 7 lanes, a half,
a quarter and an eighth of the vector. A piece that is left out goes to or from a spare place, so
that few branches are needed.
"""

from collections.abc import Iterator


def _holder(size: int) -> str:
    """The type in which so many bytes are moved."""
    return f"i{8 * size}" if size <= 8 else f"<{size // 8} x i64>"


def _words(first: int, count: int) -> str:
    return f"<{count} x i32> <{', '.join(f'i32 {first + each}' for each in range(count))}>"


def _sizes(itemsize: int, lanes: int) -> list[int]:
    """Of the pieces, in bytes, smallest first."""
    return [itemsize << step for step in range(lanes.bit_length() - 1)]


def _start(itemsize: int, lanes: int) -> str:
    return f"""%start = inttoptr i64 %address to ptr
        %bytes = mul i64 %valid, {itemsize}
        %is_whole = icmp sge i64 %valid, {lanes}
        br i1 %is_whole, label %whole, label %not_whole
    not_whole:
        %has_any = icmp sgt i64 %valid, 0
        br i1 %has_any, label %pieces, label %nothing"""


def _place(size: int, spare: str) -> str:
    """A piece lies after all larger ones."""
    return f"""%bit{size} = and i64 %bytes, {size}
        %has{size} = icmp ne i64 %bit{size}, 0
        %offset{size} = and i64 %bytes, {-2 * size}
        %own{size} = getelementptr i8, ptr %start, i64 %offset{size}
        %at{size} = select i1 %has{size}, ptr %own{size}, ptr {spare}"""


def _joining(size: int) -> Iterator[str]:
    """Put a piece before the smaller ones, which are %rest of the same size."""
    own, double, rest = _holder(size), _holder(2 * size), f"%rest{size}"
    yield f"%piece{size} = load {own}, ptr %at{size}, align 1"
    yield f"%low{size} = select i1 %has{size}, {own} %piece{size}, {own} {rest}"
    if size < 8:
        yield f"%a{size} = zext {own} %low{size} to {double}"
        yield f"%b{size} = zext {own} {rest} to {double}"
        yield f"%c{size} = shl {double} %b{size}, {8 * size}"
        yield f"%rest{2 * size} = or {double} %a{size}, %c{size}"
        return
    words = f"<{size // 8} x i64>"
    yield f"%a{size} = bitcast {own} %low{size} to {words}"
    yield f"%b{size} = bitcast {own} {rest} to {words}"
    both = f"{words} %a{size}, {words} %b{size}"
    yield f"%rest{2 * size} = shufflevector {both}, {_words(0, size // 4)}"


def _splitting(size: int) -> Iterator[str]:
    """Store a piece from the start of %rest of twice its size."""
    own, double, rest = _holder(size), _holder(2 * size), f"%rest{2 * size}"
    if size < 8:
        yield f"%low{size} = trunc {double} {rest} to {own}"
        yield f"%a{size} = lshr {double} {rest}, {8 * size}"
        yield f"%high{size} = trunc {double} %a{size} to {own}"
    for half, first in (("low", 0), ("high", size // 8)) if size >= 8 else ():
        picks = _words(first, size // 8)
        yield f"%{half}_words{size} = shufflevector {double} {rest}, {double} poison, {picks}"
        yield f"%{half}{size} = bitcast <{size // 8} x i64> %{half}_words{size} to {own}"
    yield f"store {own} %low{size}, ptr %at{size}, align 1"
    yield f"%rest{size} = select i1 %has{size}, {own} %high{size}, {own} %low{size}"


def loading(name: str, vector: str, itemsize: int, lanes: int) -> str:
    """The other lanes get zeros, or copies of valid ones."""
    size, zeros = itemsize * lanes, f"@{name}.zeros"
    steps = [f"%rest{itemsize} = add {_holder(itemsize)} 0, 0"]
    for piece in _sizes(itemsize, lanes):
        steps += [_place(piece, zeros), *_joining(piece)]
    return f"""{zeros} = private constant [{size} x i8] zeroinitializer
    define {vector} @{name}(i64 %address, i64 %valid) {{
        {_start(itemsize, lanes)}
    whole:
        %all = load {vector}, ptr %start, align 1
        ret {vector} %all
    nothing:
        ret {vector} zeroinitializer
    pieces:
        {"\n".join(steps)}
        %some = bitcast {_holder(size)} %rest{size} to {vector}
        ret {vector} %some }}"""


def storing(name: str, vector: str, itemsize: int, lanes: int) -> str:
    size = itemsize * lanes
    steps = [f"%rest{size} = bitcast {vector} %value to {_holder(size)}"]
    for piece in reversed(_sizes(itemsize, lanes)):
        steps += [_place(piece, "%spare"), *_splitting(piece)]
    return f"""define i32 @{name}(i64 %address, i64 %valid, {vector} %value) {{
        %spare = alloca [{size} x i8]
        {_start(itemsize, lanes)}
    whole:
        store {vector} %value, ptr %start, align 1
        ret i32 0
    pieces:
        {"\n".join(steps)}
        ret i32 0
    nothing:
        ret i32 0 }}"""
