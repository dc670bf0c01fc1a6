"""Random weights, made as bytes in their final format.

The bytes come from SHAKE-128, and the only real arithmetic is IEEE add, multiply, divide and square
root, so they are the same on every machine and in every Python. No step loops over weights in Python:
a block's quants are raw random bytes, and its scale is patched in with a strided table look-up.
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from toolkit import gguf

POOL_BYTES = 1 << 20


@dataclass(frozen=True)
class Scales:
    """Where a block keeps its f16 scale, and the root mean square of its values when that scale is 1."""

    offset: int
    unit_rms: float
    mean_quant: float = 0.0  # in formats with a second scale, for the minimum, which follows the first


def _mean_square(low: int, high: int) -> float:
    return sum(n * n for n in range(low, high + 1)) / (high - low + 1)


def _with_minimum(top: int) -> Scales:
    """A value is sc * q - mean * m, with q in 0..top and both sc and m in 0..63."""
    mean = top / 2
    square = _mean_square(0, 63) * (_mean_square(0, top) + mean * mean) - 2 * mean * mean * 31.5 * 31.5
    return Scales(0, math.sqrt(square), mean)


SCALES = {
    gguf.Q4_0: Scales(0, math.sqrt(_mean_square(-8, 7))),
    gguf.Q5_0: Scales(0, math.sqrt(_mean_square(-16, 15))),
    gguf.Q8_0: Scales(0, math.sqrt(_mean_square(-127, 127))),
    gguf.Q4_K: _with_minimum(15),
    gguf.Q5_K: _with_minimum(31),
    gguf.Q6_K: Scales(208, math.sqrt(_mean_square(-128, 127) * _mean_square(-32, 31))),
}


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


def _blocks(seed: str, kind: gguf.TensorType, count: int, rms: float) -> bytearray:
    stride = kind.block_bytes
    data = _noise(seed, count * stride)
    if kind not in SCALES:
        limit = math.sqrt(3) * rms
        code = "e" if kind == gguf.F16 else "f"
        _patch(data, stride - 2, stride, data[stride - 1 :: stride], _spread(-limit, limit), code)
        return data
    scales = SCALES[kind]
    choice = data[scales.offset :: stride]
    table = _spread(0.5 * rms / scales.unit_rms, 1.5 * rms / scales.unit_rms)
    if kind == gguf.Q8_0:
        data = data.replace(b"\x80", b"\x00")  # no quantizer writes -128, and some kernels rely on that
    elif scales.mean_quant:
        _patch(data, scales.offset + 2, stride, choice, [d * scales.mean_quant for d in table])
    else:
        # These quants have a mean of -1/2. Scales of both signs keep that from adding up along a row.
        table = [-d if byte % 2 else d for byte, d in enumerate(table)]
    _patch(data, scales.offset, stride, choice, table)
    return data


def matrix(seed: str, kind: gguf.TensorType, length: int, rows: int, rms: float) -> Iterator[memoryview]:
    """Rows of weights with mean 0 and roughly the given root mean square, in pieces.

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
