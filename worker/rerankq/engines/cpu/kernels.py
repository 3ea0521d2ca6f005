"""The work between two matrix products. Each kernel reads a product and writes the next one's operand.

All widths are multiples of LANES: the weights are padded with zeros where a model's are not.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rerankq.engines.cpu.jit import Array, inline, kernel, subroutine
from rerankq.engines.cpu.llvm import HAS_AVX512, LANES
from rerankq.engines.cpu.simd import (
    Vector,
    absolute,
    broadcast,
    distance_from_integer,
    hadamard,
    is_float32,
    is_int8,
    load,
    low_bits_as_exponent,
    max_of_lanes,
    maximum,
    minimum,
    store,
    sum_of_lanes,
    swap_neighbours,
    times_power_of_two,
)

LOG2_E = math.log2(math.e)
INT8_MAX = 127
FIRST_OF_FOUR = np.tile(np.array([1, 0, 0, 0], np.float32), LANES // 4)
# Polynomials, highest power first, fitted for the least largest error. The short ones serve where the
# result is rounded to 16 bits or fewer.
# 2 ** x from -0.5 to 0.5, with relative errors of 1e-7 and 1e-4:
EXP2 = (0.00132647423, 0.00967151798, 0.0555073376, 0.24022242, 0.693146978, 1.0)
SHORT_EXP2 = (0.055008959, 0.242211375, 0.69328297, 1.0)
# log2 of the normal distribution's tail beyond x, which give GELU errors of 4e-7 and 6e-5:
NORMAL_TAIL = (-0.000473293926, 0.00708446061, -0.0518271672, -0.459992647, -1.15078777, -1.00003763)
SHORT_NORMAL_TAIL = (-0.0248739279, -0.49885358, -1.12921961, -1.00353677)


class Operand(NamedTuple):
    """The input of a matrix product: a row for each token, in fp32, bf16 or int8."""

    values: Array
    scales: Array
    """In int8 and in pairs, what each row was divided by."""
    offsets: Array
    """In pairs, what each row adds to its sums."""
    in_pairs: bool
    """Whether it is for `multiply_tile_in_pairs`."""
    scratch: Array
    """One row in fp32, where a kernel builds it."""


class Norms(NamedTuple):
    """A model's LayerNorms or RMSNorms, in the order in which they are used."""

    weights: Array
    biases: Array
    epsilon: float
    width: int
    """Without the padding."""
    is_layer_norm: bool


class Activation(IntEnum):
    """The activation functions that `activate` has."""

    GELU = 0
    GELU_TANH = 1
    SILU = 2
    RELU = 3
    TANH = 4


@kernel
def write_rows(source: Array, rows: tuple[int, int], operand: Operand) -> None:
    for row in range(*rows):
        write_row(source[row], source.shape[1], operand, row)


@subroutine
def add_and_normalize(
    hidden: Array,
    update: Array,
    rows: tuple[int, int],
    norms: Norms,
    number: int,
    keeps_normalized: bool,
    operand: Operand,
) -> None:
    """Adds `update` to the residual stream `hidden`, and writes the normalized sum to `operand`.

    With `keeps_normalized`, as in BERT, the normalized sum also replaces the residual stream.
    """
    padded_width, weight, bias = hidden.shape[1], norms.weights[number], norms.biases[number]
    for row in range(*rows):
        state = hidden[row]
        total = broadcast(0)
        for column in range(0, padded_width, LANES):
            x = load(state, column) + load(update, (row, column))
            store(state, column, x)
            total = total + x
        mean = sum_of_lanes(total) / np.float32(norms.width) if norms.is_layer_norm else np.float32(0)

        squares = broadcast(0)
        for column in range(0, padded_width, LANES):
            x = load(state, column) - mean
            squares = squares + x * x
        from_padding = np.float32(padded_width - norms.width) * mean * mean
        variance = (sum_of_lanes(squares) - from_padding) / np.float32(norms.width)
        scale = np.float32(1) / np.sqrt(variance + np.float32(norms.epsilon))

        normalized = state if keeps_normalized else operand.scratch
        for column in range(0, padded_width, LANES):
            x = (load(state, column) - mean) * scale
            store(normalized, column, x * load(weight, column) + load(bias, column))
        write_row(normalized, padded_width, operand, row)


@subroutine
def activate(
    product: Array, rows: tuple[int, int], width: int, activation: int, is_gated: bool, operand: Operand
) -> None:
    """A gated product is twice `width` wide, and its second half multiplies the activated first."""
    is_exact = is_float32(operand.values)
    for row in range(*rows):
        for column in range(0, width, LANES):
            x = load(product, (row, column))
            if activation == Activation.GELU.value:
                x = gelu(x, is_exact)
            elif activation == Activation.GELU_TANH.value:
                x = x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi), is_exact)
            elif activation == Activation.SILU.value:
                x = x * sigmoid(x, is_exact)
            elif activation == Activation.RELU.value:
                x = maximum(0, x)
            else:
                x = 2 * sigmoid(2 * x, is_exact) - 1
            if is_gated:
                x = x * load(product, (row, width + column))
            store(operand.scratch, column, x)
        write_row(operand.scratch, width, operand, row)


@subroutine
def write_row(source: Array, width: int, operand: Operand, row: int) -> None:
    """Puts a row of fp32 into the operand's form."""
    if is_int8(operand.values):
        _write_int8_row(source, width, operand, row)
    elif is_float32(operand.values) and operand.in_pairs:
        _write_row_for_pairs(source, width, operand, row)
    else:
        for column in range(0, width, LANES):
            store(operand.values, (row, column), load(source, column))


@inline
def _write_int8_row(source: Array, width: int, operand: Operand, row: int) -> None:
    """The rotation spreads an outlier channel over LANES channels. The weights are rotated back."""
    largest = broadcast(1e-30)
    for column in range(0, width, LANES):
        rotated = hadamard(load(source, column))
        store(operand.scratch, column, rotated)
        largest = maximum(largest, absolute(rotated))
    operand.scales[row] = max_of_lanes(largest) / np.float32(INT8_MAX)
    inverse = np.float32(1) / operand.scales[row]
    for column in range(0, width, LANES):
        store(operand.values, (row, column), load(operand.scratch, column) * inverse)


@inline
def _write_row_for_pairs(source: Array, width: int, operand: Operand, row: int) -> None:
    """Scales it to a root mean square of 1, as the weights are."""
    squares, neighbours = broadcast(1e-30), broadcast(0)
    for column in range(0, width, LANES):
        x = load(source, column)
        squares, neighbours = squares + x * x, neighbours + x * swap_neighbours(x)
    operand.scales[row] = np.sqrt(sum_of_lanes(squares) / np.float32(width))
    inverse = np.float32(1) / operand.scales[row]
    operand.offsets[row] = sum_of_lanes(neighbours * load(FIRST_OF_FOUR, 0)) * inverse * inverse
    for column in range(0, width, LANES):
        store(operand.values, (row, column), load(source, column) * inverse)


@inline
def exp2(x: Vector, is_exact: bool) -> Vector:
    """2 ** x. It is exactly 0 for minus infinity, and at least 2 ** 127 where it would overflow."""
    if HAS_AVX512:
        fraction = distance_from_integer(x)
        return times_power_of_two(_exp2_of_fraction(fraction, is_exact), x - fraction)
    x = minimum(127, maximum(-127, x))
    # Adding 1.5 * 2 ** 23 rounds to an integer, which is left in the lowest bits.
    shifted = x + (1.5 * 2**23 + 127)
    fraction = x - (shifted - (1.5 * 2**23 + 127))
    return _exp2_of_fraction(fraction, is_exact) * low_bits_as_exponent(shifted)


@inline
def _exp2_of_fraction(x: Vector, is_exact: bool) -> Vector:
    return polynomial(EXP2, x) if is_exact else polynomial(SHORT_EXP2, x)


@inline
def gelu(x: Vector, is_exact: bool) -> Vector:
    size = absolute(x)
    log_tail = polynomial(NORMAL_TAIL, size) if is_exact else polynomial(SHORT_NORMAL_TAIL, size)
    return maximum(0, x) - size * exp2(log_tail, is_exact)


@inline
def sigmoid(x: Vector, is_exact: bool) -> Vector:
    return 1 / (1 + exp2(maximum(-80, x) * -LOG2_E, is_exact))


@inline
def polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    total = broadcast(coefficients[0])
    for power in range(1, len(coefficients)):
        total = total * x + coefficients[power]
    return total
