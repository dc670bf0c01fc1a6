"""Random weights, made as bytes in their final format.

The bytes come from SHAKE-128, and the only real arithmetic is IEEE add, multiply, divide and square
root, so they are the same on every machine and in every Python. No step loops over weights in Python:
a block's quants are raw random bytes, and its scale is patched in with a strided table look-up.
"""

from __future__ import annotations

import bisect
import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toolkit.models import ggml

POOL_BYTES = 1 << 20


@dataclass(frozen=True)
class Scales:
    """Where a block keeps its f16 scale, and the root mean square of its values when that scale is 1."""

    offset: int
    unit_rms: float
    minimum: float = 0.0  # in formats where a second scale follows: its ratio to the first for a mean of 0


def _mean_square(low: int, high: int) -> float:
    return sum(n * n for n in range(low, high + 1)) / (high - low + 1)


def _with_minimum(top: int, top_scale: int = 63, offset: int = 0) -> Scales:
    """A value is sc * q - mean * m, with q in 0..top and both sc and m in 0..top_scale."""
    mean, mean_scale = top / 2, top_scale / 2
    square = _mean_square(0, top_scale) * (_mean_square(0, top) + mean * mean)
    return Scales(offset, math.sqrt(square - 2 * mean * mean * mean_scale * mean_scale), mean)


def _with_offset(top: int) -> Scales:
    """A value is q - mean, with q in 0..top."""
    return Scales(0, math.sqrt(_mean_square(0, top) - top * top / 4), -top / 2)


SCALES = {
    ggml.Q4_0: Scales(0, math.sqrt(_mean_square(-8, 7))),
    ggml.Q5_0: Scales(0, math.sqrt(_mean_square(-16, 15))),
    ggml.Q8_0: Scales(0, math.sqrt(_mean_square(-127, 127))),
    ggml.Q4_K: _with_minimum(15),
    ggml.Q5_K: _with_minimum(31),
    ggml.Q6_K: Scales(208, math.sqrt(_mean_square(-128, 127) * _mean_square(-32, 31))),
    ggml.Q4_1: _with_offset(15),
    ggml.Q5_1: _with_offset(31),
    ggml.Q2_K: _with_minimum(3, 15, offset=80),
    ggml.Q3_K: Scales(108, math.sqrt(_mean_square(-32, 31) * _mean_square(-4, 3))),
    ggml.Q1_0: Scales(0, 1.0),
    ggml.TQ1_0: Scales(52, math.sqrt(2 / 3)),
    ggml.TQ2_0: Scales(64, math.sqrt(2 / 3)),
    # The IQ formats look their values up in codebooks, so these are measured on the host's dequantizers.
    ggml.IQ1_S: Scales(0, 7.16),
    ggml.IQ1_M: Scales(48, 7.16),
    ggml.IQ2_XXS: Scales(0, 53.3),
    ggml.IQ2_XS: Scales(0, 55.6),
    ggml.IQ2_S: Scales(0, 56.4),
    ggml.IQ3_XXS: Scales(0, 143.0),
    ggml.IQ3_S: Scales(0, 141.0),
    ggml.IQ4_NL: Scales(0, 67.4),
    ggml.IQ4_XS: Scales(0, 1250.0),
}

# What each byte of FP8 stands for, up to the sign bit. 127 is NaN.
E4M3 = [math.ldexp(byte % 8 + (8 if byte > 7 else 0), max(byte // 8, 1) - 10) for byte in range(127)]

# The FP4 formats start a block with one-byte scales: how many, and what each byte stands for.
FP4_RMS = math.sqrt(sum(n * n for n in (0, 1, 2, 3, 4, 6, 8, 12)) / 8)
FP4_SCALES = {
    ggml.MXFP4: (1, [math.ldexp(1, byte - 128) for byte in range(255)]),
    ggml.NVFP4: (4, [value / 2 for value in E4M3]),
}

# Each byte as four 2-bit digits below 3.
TERNARY_DIGITS = bytes(sum(byte * 81 // 256 // 3**n % 3 << 2 * n for n in range(4)) for byte in range(256))


def _noise(seed: str, size: int) -> bytearray:
    return bytearray(hashlib.shake_128(seed.encode()).digest(size))


def _spread(low: float, high: float) -> list[float]:
    """One value for each byte, evenly over a range."""
    return [low + (high - low) * (byte + 0.5) / 256 for byte in range(256)]


def _patch(
    data: bytearray, offset: int, stride: int, choice: bytearray, table: Sequence[float], code: str = "e"
) -> None:
    """Writes the top two bytes of table[choice[n]], as an f16 ("e") or an f32 ("f"), into block n."""
    packed = struct.pack(f"<256{code}", *table)
    size = struct.calcsize(code)
    for byte in range(2):
        data[offset + byte :: stride] = choice.translate(packed[size - 2 + byte :: size])


def _patch_nibbles(
    data: bytearray, offset: int, stride: int, choice: bytearray, table: Sequence[float]
) -> None:
    """As _patch, for IQ1_M, which spreads its f16 over the top nibbles of four 16-bit words."""
    halves = struct.unpack("<256H", struct.pack("<256e", *table))
    for word in range(4):
        tops = slice(offset + 2 * word + 1, None, stride)
        kept = data[tops].translate(bytes(byte & 15 for byte in range(256)))
        added = choice.translate(bytes((half >> 4 * word & 15) << 4 for half in halves))
        data[tops] = (int.from_bytes(kept, "big") | int.from_bytes(added, "big")).to_bytes(len(kept), "big")


def _nearest(meanings: Sequence[float], values: Sequence[float]) -> bytes:
    """The byte for each magnitude. These formats are coarse: rounding the squares keeps the mean square."""
    edges = [(low * low + high * high) / 2 for low, high in zip(meanings, meanings[1:])]
    return bytes(bisect.bisect(edges, value * value) for value in values)


def _patch_fp4(data: bytearray, kind: ggml.TensorType, rms: float) -> None:
    count, meanings = FP4_SCALES[kind]
    table = _nearest(meanings, _spread(0.5 * rms / FP4_RMS, 1.5 * rms / FP4_RMS))
    for offset in range(count):
        data[offset :: kind.block_bytes] = data[offset :: kind.block_bytes].translate(table)


def _blocks(seed: str, kind: ggml.TensorType, count: int, rms: float) -> bytearray:
    stride = kind.block_bytes
    data = _noise(seed, count * stride)
    if kind in FP4_SCALES:
        _patch_fp4(data, kind, rms)
        return data
    limit = math.sqrt(3) * rms
    if kind == ggml.F8_E4M3:
        magnitudes = _nearest(E4M3, _spread(0, limit)[::2])
        return data.translate(magnitudes + bytes(byte | 128 for byte in magnitudes))
    if kind not in SCALES:
        code = "e" if kind == ggml.F16 else "f"
        _patch(data, stride - 2, stride, data[stride - 1 :: stride], _spread(-limit, limit), code)
        return data
    scales = SCALES[kind]
    choice = data[scales.offset :: stride]
    table = _spread(0.5 * rms / scales.unit_rms, 1.5 * rms / scales.unit_rms)
    if kind == ggml.Q8_0:
        data = data.replace(b"\x80", b"\x00")  # no quantizer writes -128, and some kernels rely on that
    elif kind == ggml.TQ2_0:
        data = data.translate(TERNARY_DIGITS)  # likewise for the digit 3
    elif scales.minimum:
        _patch(data, scales.offset + 2, stride, choice, [d * scales.minimum for d in table])
    else:
        # Most quants have a mean other than 0. Scales of both signs keep that from adding up along a row.
        table = [-d if byte % 2 else d for byte, d in enumerate(table)]
    if kind == ggml.IQ1_M:
        _patch_nibbles(data, scales.offset, stride, choice, table)
    else:
        _patch(data, scales.offset, stride, choice, table)
    return data


def matrix(seed: str, kind: ggml.TensorType, length: int, rows: int, rms: float) -> Iterator[memoryview]:
    """Rows of weights with mean 0 and roughly the given root mean square, as a series of buffers.

    A large matrix repeats a pool of blocks. The pool has at least one block for each row, and its size
    is coprime to the row length, so that no two rows start at the same block.
    """
    per_row = length // kind.block_values
    period = max(rows, POOL_BYTES // kind.block_bytes)
    while math.gcd(period, per_row) != 1:
        period += 1
    pool = memoryview(_blocks(seed, kind, min(period, rows * per_row), rms))
    size = rows * per_row * kind.block_bytes
    for start in range(0, size, len(pool)):
        yield pool[: size - start]


def vector(seed: str, length: int, low: float, high: float) -> bytes:
    table = _spread(low, high)
    return struct.pack(f"<{length}f", *(table[byte] for byte in _noise(seed, length)))
