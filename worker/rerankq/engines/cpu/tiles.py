"""The innermost loop of every matrix product: a tile of the output, kept in registers.

The right-hand matrix is stored as panels of LANES columns. Each lane of a panel holds a 32-bit word of its
column at a time: one fp32, two bf16 or four int8, which is what one instruction multiplies.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rerankq.engines.cpu import llvm
from rerankq.engines.cpu.llvm import (
    BFLOATS,
    FLOAT,
    FLOATS,
    HALF_WORDS,
    HAS_AVX512,
    HAS_AVX512_BF16,
    HAS_VNNI,
    LANES,
    WORD,
    WORDS,
    intrinsic,
)
from rerankq.engines.cpu.simd import VECTOR

# A tile takes 16 of AVX-512's 32 registers, or 12 of AVX2's 16.
TILE_ROWS = 8 if HAS_AVX512 else 6
TILE = types.UniTuple(VECTOR, TILE_ROWS)
INDEX = cgutils.intp_t
# One column takes a store for each word. So many side by side take no more.
COLUMNS_AT_ONCE = 8


@intrinsic
def zero_tile(_: Any) -> Any:
    return TILE(), lambda context, builder, *_: context.make_tuple(builder, TILE, [FLOATS(0.0)] * TILE_ROWS)


@intrinsic
def multiply_tile(_: Any, tile: Any, left: Any, index: Any, panel: Any, depth: Any) -> Any:
    """Adds to `tile` the product of a panel, given by its address, with the rows of `left` from `index` on.

    Both are read `depth` deep, rounded up to whole words. In int8 the tile holds the bits of int32.
    """
    per_word = 32 // left.dtype.bitwidth
    dot = {1: _dot_fp32, 2: _dot_bf16, 4: _dot_int8}[per_word]

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile, matrix, index, panel, depth = values
        rows = _row_pointers(context, builder, left, matrix, index)
        panel = builder.inttoptr(panel, rows[0].type)
        sums = [cgutils.alloca_once_value(builder, each) for each in cgutils.unpack_tuple(builder, tile)]
        with cgutils.for_range_slice(builder, INDEX(0), depth, INDEX(per_word)) as (step, _):
            words = llvm.load(builder, builder.gep(panel, [builder.mul(step, INDEX(LANES))]), WORDS)
            for row, total in zip(rows, sums, strict=True):
                word = llvm.broadcast(builder, llvm.load(builder, builder.gep(row, [step]), WORD))
                builder.store(dot(builder, word, words, builder.load(total)), total)
        return context.make_tuple(builder, TILE, [builder.load(total) for total in sums])

    return TILE(TILE, left, llvm.index_type(left), types.intp, types.intp), build


@intrinsic
def multiply_tile_in_pairs(_: Any, left: Any, index: Any, panel: Any, depth: Any) -> Any:
    """An fp32 `multiply_tile` from zero, with a quarter fewer multiplications (Winograd, 1968).

    Of each four terms, the first two are taken as (a0 + b1) * (a1 + b0). That trades a multiplication for
    two additions, for which AMD's cores have idle units. The caller subtracts the sums of a0 * a1 and of
    b0 * b1, and scales both sides alike, or one would be lost in the other's rounding.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        matrix, index, panel, depth = values
        rows = _row_pointers(context, builder, left, matrix, index)
        panel = builder.inttoptr(panel, FLOATS.as_pointer())
        sums = [cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in rows]
        with cgutils.for_range_slice(builder, INDEX(0), depth, INDEX(4)) as (step, _):
            steps = [builder.add(step, INDEX(term)) for term in range(4)]
            b = [llvm.load(builder, builder.gep(panel, [each]), FLOATS) for each in steps]
            for row, total in zip(rows, sums, strict=True):
                a = [
                    llvm.broadcast(builder, llvm.load(builder, builder.gep(row, [each]), FLOAT))
                    for each in steps
                ]
                for factors in (
                    (a[2], b[2]),
                    (a[3], b[3]),
                    (builder.fadd(a[0], b[1]), builder.fadd(a[1], b[0])),
                ):
                    builder.store(llvm.multiply_add(builder, *factors, builder.load(total)), total)
        return context.make_tuple(builder, TILE, [builder.load(total) for total in sums])

    return TILE(left, llvm.index_type(left), types.intp, types.intp), build


@intrinsic
def multiply_on_onednn(
    _: Any, function: Any, left: Any, rows: Any, depth: Any, panel: Any, product: Any, index: Any
) -> Any:
    """Writes left[:rows, :depth] @ panel to `product`, from `index` on. In int8 it writes int32.

    `function` is the address of torch_cpublas_brgemm.
    """
    byte, char, int32, float32, bfloat16 = 0, 1, 3, 6, 15  # c10::ScalarType
    scalar_types = {32: [float32] * 3, 16: [bfloat16, bfloat16, float32], 8: [byte, char, int32]}

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function, matrix, rows, depth, panel, output, index = values
        lanes, flag = rows.type(LANES), ir.IntType(8)
        arguments = [
            *(rows, lanes, depth),
            llvm.row_stride(context, builder, left, matrix),
            lanes,
            llvm.row_stride(context, builder, product, output),
            *map(WORD, scalar_types[left.dtype.bitwidth]),
            flag(0),  # Does not add to the output.
            context.make_array(left)(context, builder, matrix).data,
            builder.inttoptr(panel, cgutils.voidptr_t),
            llvm.element(context, builder, product, output, index),
            flag(int(left.dtype != types.float32)),  # The panel's rows are interleaved.
        ]
        function_type = ir.FunctionType(WORD, [argument.type for argument in arguments])
        builder.call(builder.inttoptr(function, function_type.as_pointer()), arguments)

    number = types.intp
    return types.void(number, left, number, number, number, product, llvm.index_type(product)), build


@intrinsic
def store_tile(_: Any, array: Any, index: Any, tile: Any) -> Any:
    """To TILE_ROWS rows of an array of fp32, from `index` on."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = _row_pointers(context, builder, array, *values[:2])
        for row, vector in zip(rows, cgutils.unpack_tuple(builder, values[2]), strict=True):
            llvm.store(builder, row, vector)

    return types.void(array, llvm.index_type(array), TILE), build


@intrinsic
def store_panel_row(_: Any, panel: Any, like: Any, row: Any, vector: Any) -> Any:
    """To the panel at an address, which has the type of the array `like`.

    bf16 needs HAS_AVX512_BF16. The other half of each word is left alone: another thread may be storing it.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        panel, _, row, vector = values
        if like.dtype == types.float32:
            llvm.store(builder, builder.gep(builder.inttoptr(panel, FLOATS.as_pointer()), [row]), vector)
            return
        registers = builder.inttoptr(panel, HALF_WORDS.as_pointer())
        own_halves = builder.shl(WORD(0x5555_5555), builder.and_(builder.trunc(row, WORD), WORD(1)))
        rounded = llvm.round_to_bf16(builder, vector)
        for register in range(2):
            doubled = llvm.shuffle(
                builder, rounded, ((register * LANES + lane) // 2 for lane in range(LANES))
            )
            pointer = builder.gep(registers, [builder.or_(builder.and_(row, INDEX(~1)), INDEX(register))])
            llvm.call(
                builder, "llvm.x86.avx512.mask.storeu.w.512", ir.VoidType(), [pointer, doubled, own_halves]
            )

    return types.void(types.intp, like, types.intp, VECTOR), build


def _column_store(count: int) -> Any:
    @intrinsic
    def store(_: Any, panel: Any, like: Any, column: Any, source: Any, index: Any) -> Any:
        """Stores `count` rows of `source`, from `index` on, as columns of the panel at an address.

        The panel has the type of the array `like`. Its first LANES rows are written.
        """

        def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
            panel, _, column, matrix, index = values
            rows = _row_pointers(context, builder, source, matrix, index, count)
            vectors = [llvm.load(builder, row, FLOATS) for row in rows]
            if like.dtype == types.uint16:
                vectors = [llvm.round_to_bf16(builder, each) for each in vectors]
            words = ir.VectorType(WORD, LANES * like.dtype.bitwidth // 32)
            transposed = llvm.transpose(builder, [builder.bitcast(each, words) for each in vectors])
            top = builder.gep(builder.inttoptr(panel, WORD.as_pointer()), [column])
            for row, vector in enumerate(transposed):
                llvm.store(builder, builder.gep(top, [INDEX(row * LANES)]), vector)

        return types.void(types.intp, like, types.intp, source, llvm.index_type(source)), build

    return store


store_panel_column, store_panel_columns = _column_store(1), _column_store(COLUMNS_AT_ONCE)


def _row_pointers(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int = TILE_ROWS
) -> list[Any]:
    first = llvm.element(context, builder, array_type, array, index)
    stride = llvm.row_stride(context, builder, array_type, array)
    return [builder.gep(first, [builder.mul(stride, INDEX(row))]) for row in range(count)]


def _dot_fp32(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return llvm.multiply_add(builder, builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS), total)


def _dot_bf16(builder: Any, left: Any, right: Any, total: Any) -> Any:
    if not HAS_AVX512_BF16:
        total = _dot_fp32(builder, builder.shl(left, WORDS(16)), builder.shl(right, WORDS(16)), total)
        upper = WORDS(-(1 << 16))
        return _dot_fp32(builder, builder.and_(left, upper), builder.and_(right, upper), total)

    def dot(left: Any, right: Any, total: Any) -> Any:
        pairs = [builder.bitcast(each, BFLOATS) for each in (left, right)]
        return llvm.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, [total, *pairs])

    return llvm.by_register(builder, dot, left, right, total)


def _dot_int8(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Unsigned times signed. Needs HAS_AVX2. Without HAS_VNNI, a sum of two products saturates at 16 bits."""

    def dot(left: Any, right: Any, total: Any) -> Any:
        octets = [builder.bitcast(each, ir.VectorType(ir.IntType(8), 2 * LANES)) for each in (left, right)]
        if HAS_VNNI:
            return llvm.call(builder, f"llvm.x86.avx512.vpdpbusd.{16 * LANES}", total.type, [total, *octets])
        multiply_pairs, add_pairs = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
            if HAS_AVX512
            else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = llvm.call(builder, f"llvm.x86.{multiply_pairs}", HALF_WORDS, octets)
        return builder.add(
            total, llvm.call(builder, f"llvm.x86.{add_pairs}", total.type, [pairs, HALF_WORDS(1)])
        )

    return builder.bitcast(llvm.by_register(builder, dot, left, right, builder.bitcast(total, WORDS)), FLOATS)
