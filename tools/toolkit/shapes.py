"""The model shapes and weight formats that the generator knows."""

from __future__ import annotations

from dataclasses import dataclass

from toolkit import gguf


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    context: int = 131072
    rope_base: float = 500000.0

    def metadata(self, epsilon: float) -> dict[str, gguf.Value]:
        keys: dict[str, gguf.Value] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": epsilon,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
        }
        if self.window:
            keys["attention.sliding_window"] = self.window
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.ffn
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture, **prefixed}


# Every row length is a multiple of 256, so that each shape exists in each format. The tiny gemma3 has
# six layers because the sixth is its first without a window.
SHAPES = {
    "8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262144, window=1024),
    "30b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
    "tiny-8b": Shape("llama", 2, 512, 768, 4, 1, 128, 1024),
    "tiny-1b": Shape("llama", 2, 256, 512, 4, 1, 64, 1024),
    "tiny-12b": Shape("gemma3", 6, 256, 512, 2, 1, 256, 1024, window=64),
    "tiny-30b": Shape("qwen3moe", 2, 256, 256, 4, 1, 128, 1024, experts=16, experts_used=4),
    "tiny-qwen2": Shape("qwen2", 2, 256, 512, 4, 2, 64, 1000),
    "tiny-qwen3": Shape("qwen3", 2, 256, 512, 4, 2, 128, 1000),
}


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
}


def file_name(model: str, quant: str, layers: int | None = None, vocabulary: int | None = None) -> str:
    cut = (f"-{layers}l" if layers else "") + (f"-{vocabulary}v" if vocabulary else "")
    return f"{model}{cut}-{quant}.gguf"
