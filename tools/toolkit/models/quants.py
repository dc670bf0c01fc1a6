"""The weight formats that a model can be written in."""

from __future__ import annotations

from dataclasses import dataclass

from toolkit.models import gguf


@dataclass(frozen=True)
class Quant:
    file_type: int  # llama.cpp's number for the mixture
    most: gguf.TensorType
    sensitive: gguf.TensorType  # the output head, and attn_v and ffn_down in odd layers
    in_turn: tuple[gguf.TensorType, ...] = ()  # if given, the layers' matrices take these types instead


# The rarer types, each with llama.cpp's number for a file that is mostly of it.
RARE_TYPES = {
    gguf.Q4_1: 3,
    gguf.Q5_1: 9,
    gguf.Q2_K: 10,
    gguf.Q3_K: 11,
    gguf.IQ1_S: 24,
    gguf.IQ1_M: 31,
    gguf.IQ2_XXS: 19,
    gguf.IQ2_XS: 20,
    gguf.IQ2_S: 28,
    gguf.IQ3_XXS: 23,
    gguf.IQ3_S: 26,
    gguf.IQ4_NL: 25,
    gguf.IQ4_XS: 30,
    gguf.MXFP4: 38,
    gguf.NVFP4: 39,
    gguf.Q1_0: 40,
    gguf.TQ1_0: 36,
    gguf.TQ2_0: 37,
}

COMMON_QUANTS = {
    "f32": Quant(0, gguf.F32, gguf.F32),
    "f16": Quant(1, gguf.F16, gguf.F16),
    "bf16": Quant(32, gguf.BF16, gguf.BF16),
    "q4_0": Quant(2, gguf.Q4_0, gguf.Q4_0),
    "q5_0": Quant(8, gguf.Q5_0, gguf.Q5_0),
    "q8_0": Quant(7, gguf.Q8_0, gguf.Q8_0),
    "q4_k_m": Quant(15, gguf.Q4_K, gguf.Q6_K),
    "q5_k_m": Quant(17, gguf.Q5_K, gguf.Q6_K),
    "q6_k": Quant(18, gguf.Q6_K, gguf.Q6_K),
}
QUANTS = {
    **COMMON_QUANTS,
    **{kind.name: Quant(number, kind, kind) for kind, number in RARE_TYPES.items()},
    "mixed": Quant(7, gguf.Q8_0, gguf.Q8_0, tuple(RARE_TYPES)),
    "f8_e4m3": Quant(42, gguf.F8_E4M3, gguf.F8_E4M3),  # build 9222 does not load it
}
