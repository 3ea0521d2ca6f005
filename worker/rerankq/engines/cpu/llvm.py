"""What the intrinsics in `simd` and `tiles` are written with: the CPU's features, and LLVM instructions.

An intrinsic is given its arguments' types. It returns its signature, and a function that writes its code.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target

# The features that numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can change.
CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX2 = "+avx2" in CPU_FEATURES
HAS_AVX512 = "+avx512bw" in CPU_FEATURES
HAS_AVX512_BF16 = HAS_AVX512 and "+avx512bf16" in CPU_FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in CPU_FEATURES

CACHE_LINE = 64
LANES = 32 if HAS_AVX512 else 16
"""The floats in a vector, which fills two registers on x86."""


class BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bf16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


FLOAT, WORD = ir.FloatType(), ir.IntType(32)
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)
HALF_WORDS, BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)
BFLOATS = ir.VectorType(BFloat(), LANES)


def intrinsic(definition: Callable[..., Any]) -> Any:
    return extending.intrinsic(definition)


def element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`, for an integer or a tuple, without numba's handling of negative ones."""
    indexes = cgutils.unpack_tuple(builder, index) if isinstance(index.type, ir.ArrayType) else [index]
    return cgutils.get_item_pointer(
        context, builder, array_type, context.make_array(array_type)(context, builder, array), indexes
    )


def index_type(array_type: Any) -> Any:
    return types.intp if array_type.ndim == 1 else types.UniTuple(types.intp, array_type.ndim)


def row_stride(context: Any, builder: Any, matrix_type: Any, matrix: Any) -> Any:
    """In elements."""
    return builder.extract_value(
        context.make_array(matrix_type)(context, builder, matrix).shape, matrix_type.ndim - 1
    )


def load(builder: Any, pointer: Any, type_: Any) -> Any:
    return builder.load(builder.bitcast(pointer, type_.as_pointer()), align=1)


def store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def call(builder: Any, name: str, returns: Any, arguments: Sequence[Any], *flags: str) -> Any:
    function_type = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, fastmath=flags)


def shuffle(builder: Any, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(WORD, len(order))(order))


def broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, WORD(0))
    return shuffle(builder, vector, [0] * LANES)


def transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """The columns of a matrix whose sides are powers of 2, and that is no higher than it is wide."""
    height, width = len(rows), rows[0].type.count
    interleaved = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
    halves = interleaved[:width], interleaved[width:]
    for _ in range(height.bit_length() - 1):
        pairs = zip(rows[: height // 2], rows[height // 2 :], strict=True)
        rows = [shuffle(builder, upper, lanes, lower) for upper, lower in pairs for lanes in halves]
    starts = range(0, width, height)
    return [shuffle(builder, row, range(start, start + height)) for row in rows for start in starts]


def registers(builder: Any, vector: Any) -> list[Any]:
    return [shuffle(builder, vector, range(start, start + LANES // 2)) for start in (0, LANES // 2)]


def by_register(builder: Any, instruction: Callable[..., Any], *vectors: Any) -> Any:
    """Applies an x86 instruction, which takes single registers, to whole vectors."""
    low, high = map(instruction, *(registers(builder, vector) for vector in vectors))
    return shuffle(builder, low, range(LANES), high)


def avx512(builder: Any, name: str, register: Any, operand: Any) -> Any:
    """A masked AVX-512 instruction on all of a register's floats."""
    all_lanes, current_rounding = ir.IntType(16)(-1), WORD(4)
    arguments = [register, operand, register, all_lanes, current_rounding]
    return call(builder, f"llvm.x86.avx512.mask.{name}.ps.512", register.type, arguments)


def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, [left, right, total])


def round_to_bf16(builder: Any, vector: Any) -> Any:
    if HAS_AVX512_BF16:
        low, high = registers(builder, vector)
        rounded = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, [high, low])
        return builder.bitcast(rounded, HALF_WORDS)
    rounded = builder.add(builder.bitcast(vector, WORDS), WORDS(0x8000))
    return builder.trunc(builder.lshr(rounded, WORDS(16)), HALF_WORDS)
