"""ggml's tensor types, and a tensor's size in each.

The gguf package has such a table too, but it lacks the newest types, and --help must work without it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorType:
    name: str
    number: int
    block_values: int
    block_bytes: int


F32 = TensorType("f32", 0, 1, 4)
F16 = TensorType("f16", 1, 1, 2)
BF16 = TensorType("bf16", 30, 1, 2)
F8_E4M3 = TensorType("f8_e4m3", 43, 1, 1)
Q4_0 = TensorType("q4_0", 2, 32, 18)
Q5_0 = TensorType("q5_0", 6, 32, 22)
Q8_0 = TensorType("q8_0", 8, 32, 34)
Q4_K = TensorType("q4_k", 12, 256, 144)
Q5_K = TensorType("q5_k", 13, 256, 176)
Q6_K = TensorType("q6_k", 14, 256, 210)
Q4_1 = TensorType("q4_1", 3, 32, 20)
Q5_1 = TensorType("q5_1", 7, 32, 24)
Q2_K = TensorType("q2_k", 10, 256, 84)
Q3_K = TensorType("q3_k", 11, 256, 110)
IQ1_S = TensorType("iq1_s", 19, 256, 50)
IQ1_M = TensorType("iq1_m", 29, 256, 56)
IQ2_XXS = TensorType("iq2_xxs", 16, 256, 66)
IQ2_XS = TensorType("iq2_xs", 17, 256, 74)
IQ2_S = TensorType("iq2_s", 22, 256, 82)
IQ3_XXS = TensorType("iq3_xxs", 18, 256, 98)
IQ3_S = TensorType("iq3_s", 21, 256, 110)
IQ4_NL = TensorType("iq4_nl", 20, 32, 18)
IQ4_XS = TensorType("iq4_xs", 23, 256, 136)
MXFP4 = TensorType("mxfp4", 39, 32, 17)
NVFP4 = TensorType("nvfp4", 40, 64, 36)
Q1_0 = TensorType("q1_0", 41, 128, 18)
Q2_0 = TensorType("q2_0", 42, 64, 18)
TQ1_0 = TensorType("tq1_0", 34, 256, 54)
TQ2_0 = TensorType("tq2_0", 35, 256, 66)


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in ggml's order: the row length comes first

    def __post_init__(self) -> None:
        if self.shape[0] % self.type.block_values:
            raise ValueError(f"{self.name}: rows of {self.shape[0]} are not whole {self.type.name} blocks")

    @property
    def rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.shape[0] // self.type.block_values * self.type.block_bytes

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes
