"""The tensors of a generated model, each with the recipe for its random content."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Union

from toolkit.models import ggml, weights

# A gain is the root mean square of a matrix's output for an input of 1.
QUIET_GAIN = 0.5  # for control and byte tokens, so that sampled text goes on and is valid UTF-8


@dataclass(frozen=True)
class Matrix:
    tensor: ggml.Tensor
    gain: float
    quiet_rows: int = 0

    def buffers(self, seed: str) -> Iterable[bytes | memoryview]:
        length = self.tensor.shape[0]
        bands = [(self.quiet_rows, QUIET_GAIN), (self.tensor.rows - self.quiet_rows, self.gain)]
        for band, (rows, gain) in enumerate(bands):
            if rows:
                rms = gain / math.sqrt(length)
                yield from weights.matrix(f"{seed}/{band}", self.tensor.type, length, rows, rms)


@dataclass(frozen=True)
class NoisyIdentity:
    """A Q8_0 matrix that passes on the start of its input, plus a random mix of all of it."""

    tensor: ggml.Tensor
    noise_gain: float

    def buffers(self, seed: str) -> Iterable[bytes | memoryview]:
        data = bytearray().join(Matrix(self.tensor, self.noise_gain).buffers(seed))
        for row in range(self.tensor.rows):
            block, index = divmod(row, ggml.Q8_0.block_values)
            start = row * self.tensor.row_bytes + block * ggml.Q8_0.block_bytes
            struct.pack_into(f"<e{index}xb{31 - index}x", data, start, 1 / 64, 64)
        yield memoryview(data)


@dataclass(frozen=True)
class RowStarts:
    """The start of each row of another model's matrix, which has the same type."""

    tensor: ggml.Tensor
    whole: Matrix

    def buffers(self, seed: str) -> Iterable[bytes | memoryview]:
        data = b"".join(self.whole.buffers(seed.replace(self.tensor.name, self.whole.tensor.name)))
        for start in range(0, len(data), self.whole.tensor.row_bytes):
            yield data[start : start + self.tensor.row_bytes]


@dataclass(frozen=True)
class Vector:
    tensor: ggml.Tensor
    mean: float
    spread: float

    def buffers(self, seed: str) -> Iterable[bytes | memoryview]:
        count = math.prod(self.tensor.shape)
        yield weights.vector(seed, count, self.mean - self.spread, self.mean + self.spread)


@dataclass(frozen=True)
class Constants:
    tensor: ggml.Tensor
    values: tuple[float, ...]

    def buffers(self, seed: str) -> Iterable[bytes | memoryview]:
        yield struct.pack(f"<{len(self.values)}f", *self.values)


Part = Union[Matrix, NoisyIdentity, RowStarts, Vector, Constants]


def matrix(name: str, kind: ggml.TensorType, *size: int, gain: float = 1.0, quiet_rows: int = 0) -> Matrix:
    """Rows that are no whole blocks of `kind` get a type with smaller blocks, as from llama-quantize."""
    fitting = next(each for each in (kind, ggml.Q8_0, ggml.F16) if size[0] % each.block_values == 0)
    return Matrix(ggml.Tensor(name, fitting, size), gain, quiet_rows)


def vector(name: str, *size: int, mean: float = 1.0, spread: float = 0.25) -> Vector:
    return Vector(ggml.Tensor(name, ggml.F32, size), mean, spread)
