"""The weight formats that a model can be written in."""

from __future__ import annotations

from dataclasses import dataclass

from toolkit.models import ggml


@dataclass(frozen=True)
class Quant:
    file_type: int  # llama.cpp's number for the mixture
    most: ggml.TensorType
    sensitive: ggml.TensorType  # the output head, and attn_v and ffn_down in odd layers
    in_turn: tuple[ggml.TensorType, ...] = ()  # if given, the layers' matrices take these types instead


# The rarer types, each with llama.cpp's number for a file that is mostly of it.
RARE_TYPES = {
    ggml.Q4_1: 3,
    ggml.Q5_1: 9,
    ggml.Q2_K: 10,
    ggml.Q3_K: 11,
    ggml.IQ1_S: 24,
    ggml.IQ1_M: 31,
    ggml.IQ2_XXS: 19,
    ggml.IQ2_XS: 20,
    ggml.IQ2_S: 28,
    ggml.IQ3_XXS: 23,
    ggml.IQ3_S: 26,
    ggml.IQ4_NL: 25,
    ggml.IQ4_XS: 30,
    ggml.MXFP4: 38,
    ggml.NVFP4: 39,
    ggml.Q1_0: 40,
    ggml.TQ1_0: 36,
    ggml.TQ2_0: 37,
}

COMMON_QUANTS = {
    "f32": Quant(0, ggml.F32, ggml.F32),
    "f16": Quant(1, ggml.F16, ggml.F16),
    "bf16": Quant(32, ggml.BF16, ggml.BF16),
    "q4_0": Quant(2, ggml.Q4_0, ggml.Q4_0),
    "q5_0": Quant(8, ggml.Q5_0, ggml.Q5_0),
    "q8_0": Quant(7, ggml.Q8_0, ggml.Q8_0),
    "q4_k_m": Quant(15, ggml.Q4_K, ggml.Q6_K),
    "q5_k_m": Quant(17, ggml.Q5_K, ggml.Q6_K),
    "q6_k": Quant(18, ggml.Q6_K, ggml.Q6_K),
}
QUANTS = {
    **COMMON_QUANTS,
    **{kind.name: Quant(number, kind, kind) for kind, number in RARE_TYPES.items()},
    "mixed": Quant(7, ggml.Q8_0, ggml.Q8_0, tuple(RARE_TYPES)),
    "f8_e4m3": Quant(42, ggml.F8_E4M3, ggml.F8_E4M3),  # build 9222 does not load it
}
