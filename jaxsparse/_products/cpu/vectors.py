"""Vectors of float32 for Numba kernels.

Numba's own vectoriser does not keep a sum in registers across a loop with indirect loads. These
are LLVM's portable vectors, which it splits into whatever registers the processor has. Arrays are
contiguous, and are addressed by flat offsets that nothing checks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen
from numba.core.types.scalars import Integer
from numba.extending import models, register_model

# An intrinsic is called without its first argument, which Numba's own annotations miss.
intrinsic: Any = numba.extending.intrinsic

_FEATURES = getattr(numba.config, "CPU_FEATURES", None)
_FEATURES = codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8

_FLOAT, _INT, _WORD = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FUSED = ("contract",)  # allows a fused multiply-add, and keeps infinities and NaN


class Vector(numba.types.Type):
    """Numba's type for `width` floats in registers."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.width))


def _operation(result: Any, kinds: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """An intrinsic that `emit(builder, *arguments)` writes. Arrays arrive as pointers."""
    kinds = [numba.intp if isinstance(kind, Integer) else kind for kind in kinds]

    def generate(context: Any, builder: Any, _: Any, values: Sequence[Any]) -> Any:
        arguments = []
        for kind, value in zip(kinds, values):
            is_array = isinstance(kind, numba.types.Array)
            arguments.append(
                context.make_array(kind)(context, builder, value).data if is_array else value
            )
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result == numba.void else value

    return result(*kinds), generate


def _load(builder: Any, data: Any, at: Any, width: int, element: Any = _FLOAT) -> Any:
    kind = ir.VectorType(element, width)
    return builder.load(builder.bitcast(builder.gep(data, [at]), kind.as_pointer()), align=1)


def _store(builder: Any, data: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(data, [at]), value.type.as_pointer()), align=1)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    picks = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(left, right, picks)


def _exchange(builder: Any, left: Any, right: Any, bit: int) -> tuple[Any, Any]:
    """Swaps the lanes of `left` that have `bit` set with the lanes of `right` that have not."""
    low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
    high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
    return _shuffle(builder, left, right, low), _shuffle(builder, left, right, high)


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    """A vector of zeros. `width` is a constant."""
    kind = ir.VectorType(_FLOAT, width.literal_value)
    return Vector(kind.count)(width), lambda *_: ir.Constant(kind, None)


@intrinsic
def load(_: Any, array: Any, at: Any, like: Any) -> Any:
    """A vector as wide as `like`."""
    return _operation(
        like, [array, at, like], lambda b, data, at, _: _load(b, data, at, like.width)
    )


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    """Writes a vector."""
    return _operation(numba.void, [array, at, value], _store)


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    """The sum of two vectors."""
    return _operation(left, [left, right], lambda builder, left, right: builder.fadd(left, right))


@intrinsic
def multiply_add(_: Any, number: Any, vector: Any, total: Any) -> Any:
    """`number * vector + total`."""

    def emit(builder: Any, number: Any, vector: Any, total: Any) -> Any:
        first = builder.insert_element(vector.type(None), number, _INT(0))
        spread = _shuffle(builder, first, first, [0] * vector.type.count)
        return builder.fadd(builder.fmul(spread, vector, flags=_FUSED), total, flags=_FUSED)

    return _operation(total, [numba.float32, vector, total], emit)


@intrinsic
def partial_dot(_: Any, left: Any, right: Any) -> Any:
    """`LANES` numbers whose sum is the dot product of two wider vectors."""

    def emit(builder: Any, *pair: Any) -> Any:
        total = None
        for first in range(0, left.width, LANES):
            parts = [_shuffle(builder, v, v, range(first, first + LANES)) for v in pair]
            term = builder.fmul(*parts, flags=_FUSED)
            total = term if total is None else builder.fadd(term, total, flags=_FUSED)
        return total

    return _operation(Vector(LANES), [left, right], emit)


def _square(builder: Any, data: Any, at: Any, stride: Any) -> list[Any]:
    offsets = [builder.add(at, builder.mul(stride, stride.type(row))) for row in range(LANES)]
    return [_load(builder, data, offset, LANES) for offset in offsets]


@intrinsic
def row_sums(_: Any, array: Any, at: Any) -> Any:
    """The sum of each of `LANES` consecutive rows of `LANES` numbers."""

    def emit(builder: Any, data: Any, at: Any) -> Any:
        rows, bit = _square(builder, data, at, at.type(LANES)), 1
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2])
            rows, bit = [builder.fadd(*_exchange(builder, *pair, bit)) for pair in pairs], 2 * bit
        return rows[0]

    return _operation(Vector(LANES), [array, at], emit)


@intrinsic
def transpose_square(_: Any, source: Any, at: Any, step: Any, out: Any, to: Any, gap: Any) -> Any:
    """Transposes `LANES` rows of `LANES` numbers. `step` and `gap` are the row strides."""

    def emit(builder: Any, source: Any, at: Any, step: Any, out: Any, to: Any, gap: Any) -> None:
        rows = _square(builder, source, at, step)
        for bit in (2**power for power in range(LANES.bit_length() - 1)):
            for i in (i for i in range(LANES) if not i & bit):
                rows[i], rows[i + bit] = _exchange(builder, rows[i], rows[i + bit], bit)
        for i, row in enumerate(rows):
            _store(builder, out, builder.add(to, builder.mul(gap, gap.type(i))), row)

    return _operation(numba.void, [source, at, step, out, to, gap], emit)


@intrinsic
def nonzero_bits(_: Any, array: Any, at: Any) -> Any:
    """A bit for each of 64 floats or bytes, set where it is not zero."""

    def emit(builder: Any, data: Any, at: Any) -> Any:
        if array.dtype == numba.float32:
            entries = _load(builder, data, at, 64)
            flags = builder.fcmp_unordered("!=", entries, entries.type(None))
        else:
            entries = _load(builder, data, at, 64, ir.IntType(8))
            flags = builder.icmp_unsigned("!=", entries, entries.type(None))
        return builder.bitcast(flags, _WORD)

    return _operation(numba.int64, [array, at], emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit, or 64."""
    return _operation(numba.int64, [bits], lambda b, bits: b.cttz(bits, cgutils.false_bit))


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """How many bits are set."""
    return _operation(numba.int64, [bits], lambda builder, bits: builder.ctpop(bits))
