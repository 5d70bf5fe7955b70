"""One tensor as the arrays that a file stores, and back. docs/saving.md gives the format."""

import math

import numpy as np

from jaxsparse._core.layouts import Shape
from jaxsparse._numerics.mx import FORMATS, Codec, Format

Parts = dict[str, np.ndarray]

_SCALE_BIAS = 127


def bits_of(array: np.ndarray) -> np.ndarray:
    """A flat view in which -0.0 differs from zero, and NaN equals itself."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")


def _storable(array: np.ndarray) -> np.ndarray:
    """`array`, or its bits where safetensors has no NumPy type for it."""
    if array.dtype.kind in "biu" or array.dtype.name in (
        "bfloat16",
        "float16",
        "float32",
        "float64",
    ):
        return array.copy(order="C") if not array.flags.c_contiguous else array
    return bits_of(array)


def _magnitudes(element: Format) -> np.ndarray:
    """The value of each code whose sign bit is clear."""
    exponent, mantissa = np.divmod(np.arange(1 << (element.bits - 1)), 1 << element.mantissa)
    significand = mantissa + (exponent > 0) * (1 << element.mantissa)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + element.emin - element.mantissa)
    return values[values <= element.largest]


def _scale_of_each(scales: np.ndarray, codec: Codec) -> np.ndarray:
    blocks = np.arange(codec.view[codec.axis]) // codec.blocks[codec.axis + 1]
    return np.take(2.0 ** (scales.astype(int) - _SCALE_BIAS), blocks, codec.axis)


def _to_codes(array: np.ndarray, codec: Codec) -> tuple[np.ndarray, np.ndarray]:
    element, values = FORMATS[codec.format], array.astype(np.float64).reshape(codec.view)
    starts = np.arange(0, codec.view[codec.axis], codec.block_size)
    peaks = np.maximum.reduceat(np.abs(values), starts, codec.axis)
    exponents = np.where(peaks > 0, np.frexp(peaks)[1] - 1 - element.emax, -_SCALE_BIAS)
    scales = np.clip(exponents + _SCALE_BIAS, 0, 254).astype(np.uint8)
    codes = np.searchsorted(
        _magnitudes(element)[:-1], np.abs(values) / _scale_of_each(scales, codec)
    )
    return (codes | np.signbit(values) << (element.bits - 1)).astype(np.uint16).ravel(), scales


def _from_codes(codes: np.ndarray, scales: np.ndarray, codec: Codec, dtype: np.dtype) -> np.ndarray:
    element = FORMATS[codec.format]
    negative, magnitude = np.divmod(codes.reshape(codec.view), 1 << (element.bits - 1))
    values = _magnitudes(element)[magnitude] * _scale_of_each(scales, codec)
    return np.where(negative, -values, values).astype(dtype)


def _pack(codes: np.ndarray, width: int) -> np.ndarray:
    bits = np.unpackbits(codes.astype("<u2")[:, None].view(np.uint8), 1, width, "little")
    return np.packbits(bits, bitorder="little")


def _unpack(data: np.ndarray, count: int, width: int) -> np.ndarray:
    if data.dtype != np.uint8 or data.shape != (-(-count * width // 8),):
        raise ValueError(f"{data.nbytes} bytes cannot hold {count} entries of {width} bits")
    bits = np.unpackbits(data, count=count * width, bitorder="little")
    return bits if width == 1 else bits.reshape(count, width) @ (1 << np.arange(width, dtype="u2"))


def encode(array: np.ndarray, codec: Codec | None) -> tuple[Parts, bool]:
    """The smallest exact encoding, and whether `array` lies on the grid of `codec`."""
    options = [{"": _storable(array)}]
    if array.itemsize > 8:
        return options[0], codec is None
    kept = bits_of(array) != 0
    mask = np.packbits(kept, bitorder="little")
    if mask.size < array.itemsize * (kept.size - np.count_nonzero(kept)):
        options.append({":mask": mask, ":values": _storable(array.reshape(-1)[kept])})
    on_grid = codec is None or not array.size
    if codec is not None and array.size and np.isfinite(array).all():
        codes, scales = _to_codes(array, codec)
        restored = _from_codes(codes, scales, codec, array.dtype)
        if on_grid := np.array_equal(bits_of(restored), bits_of(array)):
            width, shared = FORMATS[codec.format].bits, {":scales": scales.ravel()}
            options.append(shared | {":codes": _pack(codes, width)})
            options.append(shared | {":mask": mask, ":codes": _pack(codes[kept], width)})
    return min(options, key=lambda parts: sum(part.nbytes for part in parts.values())), on_grid


def decode(parts: Parts, shape: Shape, dtype: np.dtype, codec: Codec | None) -> np.ndarray:
    """The inverse of `encode`. It checks each size before it allocates."""
    count = size = math.prod(shape)
    kept = _unpack(parts[":mask"], size, 1).view(bool) if ":mask" in parts else None
    if kept is not None:
        count = int(np.count_nonzero(kept))
    if codec is None:
        stored = parts["" if kept is None else ":values"]
        if stored.dtype != _storable(np.zeros(1, dtype)).dtype:
            raise ValueError(f"it holds {stored.dtype} in place of {dtype}")
        values = stored.reshape(-1).view(dtype).reshape(count)
    else:
        values = _unpack(parts[":codes"], count, FORMATS[codec.format].bits)
    if kept is not None:
        values, packed = np.zeros(size, values.dtype), values
        values[kept] = packed
    if codec is not None:
        scales = parts[":scales"].reshape(np.delete(codec.blocks, codec.axis + 1))
        values = _from_codes(values, scales, codec, dtype)
    return values.reshape(shape)
