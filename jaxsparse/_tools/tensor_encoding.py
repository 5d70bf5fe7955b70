"""One tensor as the arrays that a file stores, and back. docs/saving.md gives the format."""

import math

import numpy as np

from jaxsparse._core.layouts import Shape
from jaxsparse._numerics.mx import FORMATS, Codec
from jaxsparse._tools.mx_blocks import Coded, decode_into

Parts = dict[str, np.ndarray]

_STORED_AS_THEY_ARE = ("bfloat16", "float16", "float32", "float64")
_ALIGNMENT = 64


def encode(array: np.ndarray, on_grid: Coded | None) -> Parts:
    """The smallest exact encoding. `on_grid` has the array's MX codes, if it has any."""
    if array.itemsize > 8:
        return {"": _storable(array)}
    kept = _bits_of(array) != 0
    count, mask_bytes = np.count_nonzero(kept), _bytes_for(array.size, 1)

    def stored_bytes(width: int) -> int:
        return min(_bytes_for(array.size, width), mask_bytes + _bytes_for(count, width))

    width = 8 * array.itemsize
    code_width = FORMATS[on_grid.codec.format].bits if on_grid else width
    if on_grid and stored_bytes(code_width) + on_grid.scales.size < stored_bytes(width):
        codes, parts = on_grid.codes.reshape(-1), {":scales": on_grid.scales.ravel()}
        if stored_bytes(code_width) < _bytes_for(array.size, code_width):
            codes, parts[":mask"] = codes[kept], np.packbits(kept, bitorder="little")
        return parts | {":codes": pack(codes, code_width)}
    if stored_bytes(width) < array.nbytes:
        values = _storable(array.reshape(-1)[kept])
        return {":mask": np.packbits(kept, bitorder="little"), ":values": values}
    return {"": _storable(array)}


def decode(parts: Parts, shape: Shape, dtype: np.dtype, codec: Codec | None) -> np.ndarray:
    """The inverse of `encode`. It checks each size before it allocates."""
    if codec is not None:
        codes = _entries(parts, math.prod(shape), dtype, FORMATS[codec.format].bits)
        array = _aligned_zeros(codes.size, dtype).reshape(shape)
        decode_into(array, codec, codes, parts[":scales"])
        return array
    return _entries(parts, math.prod(shape), dtype, None).reshape(shape)


def _entries(parts: Parts, size: int, dtype: np.dtype, code_width: int | None) -> np.ndarray:
    """All `size` codes or values, with zeros outside the mask."""
    kept = _unpack(parts[":mask"], size, 1).view(bool) if ":mask" in parts else None
    count = size if kept is None else int(np.count_nonzero(kept))
    if code_width is None:
        stored = parts["" if kept is None else ":values"]
        if stored.dtype != _storable(np.zeros(1, dtype)).dtype:
            raise ValueError(f"it holds {stored.dtype} in place of {dtype}")
        stored = stored.reshape(-1).view(dtype).reshape(count)
    else:
        stored = _unpack(parts[":codes"], count, code_width)
    if kept is None:
        return stored
    entries = _aligned_zeros(size, stored.dtype)
    entries[kept] = stored
    return entries


def _aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    """On a CPU, `jax.device_put` adopts an aligned array, and copies any other."""
    room = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size * dtype.itemsize].view(dtype)


def _bits_of(array: np.ndarray) -> np.ndarray:
    """A flat view in which -0.0 differs from zero, and NaN equals itself."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")


def _storable(array: np.ndarray) -> np.ndarray:
    """`array`, or its bits where safetensors has no NumPy type for it."""
    if array.dtype.kind in "biu" or array.dtype.name in _STORED_AS_THEY_ARE:
        return np.asarray(array, order="C")
    return _bits_of(array)


def _bytes_for(count: int, width: int) -> int:
    return -(-count * width // 8)


def _overlaps(width: int) -> list[tuple[int, int, int]]:
    """Eight codes fill `width` bytes. Lists (code, byte, the code's first bit less the byte's)."""
    pairs = [(code, byte, code * width - 8 * byte) for code in range(8) for byte in range(width)]
    return [(code, byte, shift) for code, byte, shift in pairs if -width < shift < 8]


def _shifted(values: np.ndarray, left: int) -> np.ndarray:
    return values << left if left >= 0 else values >> -left


def _in_rows(values: np.ndarray, length: int) -> np.ndarray:
    missing = -values.size % length
    return (np.pad(values, (0, missing)) if missing else values).reshape(-1, length)


def pack(codes: np.ndarray, width: int) -> np.ndarray:
    """Flat `codes` of `width` bits each as bytes, without gaps and lowest bit first."""
    if width == 8:
        return codes
    groups = _in_rows(codes, 8)
    data = np.zeros((len(groups), width), np.uint8)
    for code, byte, shift in _overlaps(width):
        data[:, byte] |= _shifted(groups[:, code], shift).astype(np.uint8, copy=False)
    return data.reshape(-1)[: _bytes_for(codes.size, width)]


def _unpack(data: np.ndarray, count: int, width: int) -> np.ndarray:
    if data.dtype != np.uint8 or data.shape != (_bytes_for(count, width),):
        raise ValueError(f"{data.nbytes} bytes cannot hold {count} entries of {width} bits")
    if width == 1:
        return np.unpackbits(data, count=count, bitorder="little")
    if width == 8:
        return data
    groups = _in_rows(data, width)
    codes: np.ndarray = np.zeros((len(groups), 8), np.uint8 if width < 8 else np.uint16)
    for code, byte, shift in _overlaps(width):
        codes[:, code] |= _shifted(groups[:, byte].astype(codes.dtype), -shift)
    codes &= (1 << width) - 1
    return codes.reshape(-1)[:count]
