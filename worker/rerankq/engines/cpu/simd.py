"""A vector of floats for numba kernels. LLVM lowers it to whichever SIMD instructions the CPU has.

Vectors take `+`, `-`, `*` and `/`, and a number stands for a vector that has it in every lane. numba and
numpy have no bf16, so an array of uint16 stands for one.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.datamodel import models
from numba.core.typeconv import Conversion

from rerankq.engines.cpu import llvm
from rerankq.engines.cpu.llvm import BYTES, CACHE_LINE, FLOAT, FLOATS, HALF_WORDS, LANES, WORDS, intrinsic

INT8_ZERO_POINT = 128

Vector = Any


class VectorType(types.Type):  # type: ignore[misc]
    """numba's type for a vector."""

    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


VECTOR = VectorType("vector")

extending.register_model(VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, FLOATS))


@extending.lower_cast(types.Number, VectorType)  # type: ignore[untyped-decorator]
def _broadcast_number(context: Any, builder: Any, source: Any, _target: Any, value: Any) -> Any:
    return llvm.broadcast(builder, context.cast(builder, value, source, types.float32))


# Arithmetic


def _define_operator(function: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # "contract" lets a product and a sum become one fused multiply-add.
            return getattr(builder, instruction)(*values, flags=["contract"])

        return VECTOR(VECTOR, VECTOR), build

    @extending.overload(function)
    def for_vectors(left, right):  # type: ignore[no-untyped-def]  # numba compares the two signatures.
        return (lambda left, right: apply(left, right)) if VECTOR in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    return VECTOR(VECTOR), lambda context, builder, signature, values: values[0]


def _selection(comparison: str) -> Any:
    @intrinsic
    def select(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *values), *values)

        return VECTOR(VECTOR, VECTOR), build

    return select


# Both give their second argument where either is NaN.
maximum, minimum = _selection(">"), _selection("<")


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, values)

    return VECTOR(VECTOR), build


@intrinsic
def low_bits_as_exponent(_: Any, vector: Any) -> Any:
    """Moves each float's lowest byte to its exponent. A byte n gives 2 ** (n - 127), and 0 gives 0."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(values[0], WORDS), WORDS(23)), FLOATS)

    return VECTOR(VECTOR), build


@intrinsic
def distance_from_integer(_: Any, vector: Any) -> Any:
    """x - round(x), and 0 for an infinity. Needs HAS_AVX512."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        to_nearest = llvm.WORD(8)
        return llvm.by_register(builder, lambda x: llvm.avx512(builder, "reduce", x, to_nearest), *values)

    return VECTOR(VECTOR), build


@intrinsic
def times_power_of_two(_: Any, vector: Any, exponents: Any) -> Any:
    """For whole `exponents`. Needs HAS_AVX512."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.by_register(builder, lambda x, n: llvm.avx512(builder, "scalef", x, n), *values)

    return VECTOR(VECTOR, VECTOR), build


@intrinsic
def from_int32_bits(_: Any, vector: Any) -> Any:
    """The numbers that a vector's bits stand for when they are read as integers."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sitofp(builder.bitcast(values[0], WORDS), FLOATS)

    return VECTOR(VECTOR), build


# Across lanes


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.call(
            builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, [FLOAT(-0.0), *values], "reassoc"
        )

    return types.float32(VECTOR), build


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, values, "nnan", "nsz")

    return types.float32(VECTOR), build


@intrinsic
def swap_neighbours(_: Any, vector: Any) -> Any:
    """[a, b, c, d] gives [b, a, d, c]."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return llvm.shuffle(builder, values[0], (lane ^ 1 for lane in range(LANES)))

    return VECTOR(VECTOR), build


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """The Walsh-Hadamard transform. Applying it twice multiplies a vector by LANES."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [vector] = values
        for step in range(LANES.bit_length() - 1):
            partners = llvm.shuffle(builder, vector, (lane ^ (1 << step) for lane in range(LANES)))
            signs = FLOATS([-1.0 if lane & (1 << step) else 1.0 for lane in range(LANES)])
            vector = llvm.multiply_add(builder, vector, signs, partners)
        return vector

    return VECTOR(VECTOR), build


@intrinsic
def hide_lanes(_: Any, vector: Any, start: Any, end: Any) -> Any:
    """Sets the lanes from `start` up to `end` to minus infinity. The bounds may lie outside the vector."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, start, end = values
        lanes = WORDS(list(range(LANES)))
        is_hidden = builder.and_(
            builder.icmp_signed(">=", lanes, llvm.broadcast(builder, start)),
            builder.icmp_signed("<", lanes, llvm.broadcast(builder, end)),
        )
        return builder.select(is_hidden, FLOATS(float("-inf")), vector)

    return VECTOR(VECTOR, types.int32, types.int32), build


# Memory


@intrinsic
def is_float32(_: Any, array: Any) -> Any:
    """Known when the kernel is compiled, so the other branch of an `if` is left out."""
    answer = array.dtype == types.float32
    return types.boolean(array), lambda *_: cgutils.true_bit if answer else cgutils.false_bit


@intrinsic
def is_int8(_: Any, array: Any) -> Any:
    answer = array.dtype == types.uint8
    return types.boolean(array), lambda *_: cgutils.true_bit if answer else cgutils.false_bit


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at `array[index]`, from fp32 or bf16."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = llvm.element(context, builder, array, *values)
        if array.dtype == types.float32:
            return llvm.load(builder, pointer, FLOATS)
        widened = builder.zext(llvm.load(builder, pointer, HALF_WORDS), WORDS)
        return builder.bitcast(builder.shl(widened, WORDS(16)), FLOATS)

    return VECTOR(array, llvm.index_type(array)), build


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Rounds to the array's type. A uint8 holds a number from -127 to 127, plus INT8_ZERO_POINT."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = values[2]
        if array.dtype == types.uint16:
            vector = llvm.round_to_bf16(builder, vector)
        elif array.dtype == types.uint8:
            # Adding 2 ** 23 leaves a float's nearest integer in its lowest bits.
            shifted = builder.fadd(vector, FLOATS(2.0**23 + INT8_ZERO_POINT), flags=["contract"])
            vector = builder.trunc(builder.bitcast(shifted, WORDS), BYTES)
        llvm.store(builder, llvm.element(context, builder, array, *values[:2]), vector)

    return types.void(array, llvm.index_type(array), VECTOR), build


@intrinsic
def address_of(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(llvm.element(context, builder, array, *values), cgutils.intp_t)

    return types.intp(array, llvm.index_type(array)), build


@intrinsic
def prefetch(_: Any, address: Any, size: Any) -> Any:
    """Starts loading `size` bytes into the L2 cache. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, size = values
        for_reading, into_l2, as_data = map(llvm.WORD, (0, 2, 1))
        with cgutils.for_range_slice(builder, start, builder.add(start, size), size.type(CACHE_LINE)) as (
            line,
            _,
        ):
            pointer = builder.inttoptr(line, cgutils.voidptr_t)
            llvm.call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, for_reading, into_l2, as_data])

    return types.void(types.intp, types.intp), build
